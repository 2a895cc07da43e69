"""A controller and every role's replicas, as children of this process."""

import logging
import os
import signal
import time
from collections.abc import Callable, Sequence
from typing import IO, Self

from disagg_transfer.config import Config, RoleConfig
from disagg_transfer.errors import ConfigError, DisaggError, Unreachable
from disagg_transfer.launcher.child import Child
from disagg_transfer.launcher.gpus import replica_names
from disagg_transfer.service import CLOSE_SIGNAL

log = logging.getLogger(__name__)

CONTROLLER = "controller"
_POLL_S = 0.02
_STOP_S = 10.0
# One value of these cannot suit several processes.
_PER_PROCESS = ("DISAGG_METRICS", "DISAGG_CONTROL_PORT", "DISAGG_GPUS")


class Pipeline:
    """Leaving the `with` block stops every process, and so does this process's death."""

    def __init__(self, config: Config, log_file: IO[bytes] | None = None) -> None:
        self.config, self._log_file = config, log_file
        self.workers: dict[str, list[Child]] = {}  # by role: those not yet found dead
        self._children: list[Child] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        # The controller goes last, so that no worker reports its loss.
        for group in (self._children[1:], self._children[:1]):
            for child in group:
                child.signal(signal.SIGINT)
                child.signal(signal.SIGCONT)
            deadline = time.monotonic() + _STOP_S
            for child in group:
                child.reap(max(deadline - time.monotonic(), 0))
                child.close()

    def start(self, flags_of: Callable[[str], Sequence[str]]) -> None:
        """Returns when each worker is ready or has failed. `flags_of` takes a worker's name or CONTROLLER."""
        # Workers wait for it, or they might join another controller that holds the address.
        self._controller = self._spawn(CONTROLLER, ["controller", *flags_of(CONTROLLER)])
        while not self._controller.ready:
            if not self._controller.alive:
                raise ConfigError(f"the controller did not start: {self._controller.ending}")
            time.sleep(_POLL_S)
            self._controller.read_news()
        for role in self.config.roles:
            self.workers[role.name] = [
                self._spawn(name, ["worker", f"--role={role.name}", f"--name={name}", *flags_of(name)])
                for name in replica_names(role)
            ]
        while [role for role in self.config.roles if not self._has_started(role)]:
            self._check_controller()
            time.sleep(_POLL_S)

    def check(self) -> None:
        """Logs the workers that have ended since the last call. Raises if the controller has."""
        self._check_controller()
        for workers in self.workers.values():
            for child in [child for child in workers if not child.alive]:
                workers.remove(child)
                log.warning("worker %s is gone: %s", child.name, child.ending)

    def drain(self, on_closed: Callable[[], None]) -> None:
        """Refuses new requests, and returns once the others have their answers. Raises if any has none."""
        controller = self._controller
        controller.read_news()  # its socket is full of old news, and would drop the answer
        controller.signal(CLOSE_SIGNAL)
        while not controller.stopping:  # or it would dismiss a worker that a queued request needs
            self._check_controller()
            time.sleep(_POLL_S / 10)
            controller.read_news()
        on_closed()
        workers = [child for children in self.workers.values() for child in children if child.alive]
        for child in workers:
            child.read_news()
        # One that has not ticked yet has no work, and no handler for the signal.
        workers = [child for child in workers if child.ticking]
        for group in (workers, [controller]):
            for child in group:
                child.signal(signal.SIGTERM)
            while any(child.alive for child in group):
                time.sleep(_POLL_S)
        if failed := [f"{child.name}: {child.ending}" for child in (controller, *workers) if child.failed]:
            raise DisaggError("\n".join(failed))

    @property
    def accepts_requests(self) -> bool:
        return bool(self._children) and self._children[0].ready

    def _check_controller(self) -> None:
        if not self._controller.alive:
            raise Unreachable(f"the controller is gone: {self._controller.ending}")

    def _has_started(self, role: RoleConfig) -> bool:
        workers = self.workers[role.name]
        for child in list(workers):
            child.read_news()
            if not child.alive:
                workers.remove(child)
                if not workers:
                    raise ConfigError(f"role {role.name} has no worker. {child.name}: {child.ending}")
                log.error("carrying on without %s, which did not start: %s", child.name, child.ending)
        # Runners that attach themselves may well be waiting for word that the daemons are up.
        return all(child.ready if role.handler else child.ticking for child in workers)

    def _spawn(self, name: str, arguments: list[str]) -> Child:
        environment = {key: value for key, value in os.environ.items() if key not in _PER_PROCESS}
        child = Child(name, [*arguments, f"--config={self.config.path}"], environment, self._log_file)
        self._children.append(child)
        return child
