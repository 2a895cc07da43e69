"""A worker's orderly end: it finishes what it has acknowledged, and says so if it could not."""

import logging

from disagg_transfer.daemon.context import Context
from disagg_transfer.wire.worker import Dismissed

log = logging.getLogger(__name__)


class Drain:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.started = False
        self.dismissed = False  # until then, the controller may send a job back that this worker began
        self.given_up: dict[str, None] = {}
        self._attended_at = 0.0

    @property
    def may_end(self) -> bool:
        return self.started and (self.dismissed or not self._context.registered)

    def start(self) -> None:
        if not self.started:
            log.info("draining: open jobs, staged payloads and unclaimed ones will finish")
            self.started, self._attended_at = True, self._context.now

    def on_dismissed(self, message: Dismissed) -> None:
        self.dismissed = True
        if message.given_up:
            self.give_up(f"{message.given_up} of the requests that it had begun")

    def give_up(self, what: str) -> None:
        if self.started:
            self.given_up[what] = None

    def tick(self, attended: bool) -> None:
        """A handler's runner is started again. One that attached itself may never come back."""
        context = self._context
        if attended or context.role.handler:
            self._attended_at = context.now
        elif (
            self.started and not self.may_end and context.now > self._attended_at + context.role.hang_grace_s
        ):
            self.dismissed = True
            self.give_up("waiting for a runner to attach")
