"""When Mooncake's ports open, and to whom. They have no authentication, so: late, and to few."""

from disagg_transfer.daemon.commands import Admit, StartEngine
from disagg_transfer.daemon.outbox import Event, Outbox


class DataPorts:
    def __init__(self, worker: str, session: str, outbox: Outbox) -> None:
        self._worker, self._outbox = worker, outbox
        self.session = session  # Mooncake's; empty until it has started
        self._hosts: dict[int, str] = {}  # by a peer's start id: the address that its connections come from
        self._waiting: list[object] = []

    @property
    def opening(self) -> bool:
        return bool(self._waiting)

    def are_open_to(self, start_id: int) -> bool:
        return start_id in self._hosts and bool(self.session)

    def open(self, owner: object) -> None:
        """The `ports_open` event says why not, or nothing. With no owner there is none."""
        if not self.session and not self._waiting:
            self._outbox.start(StartEngine(), Event("opened", self))
        self._waiting.append(owner)
        if self.session:
            self.on_started(self, (self.session, ""))

    def on_started(self, _: object, result: tuple[str, str]) -> None:
        self.session, why_not = result
        reason = why_not and f"Mooncake did not start on {self._worker}: {why_not}"
        self._outbox.events += [Event("ports_open", owner, reason) for owner in self._waiting if owner]
        self._waiting.clear()

    def admit(self, start_id: int, host: str) -> None:
        if self._hosts.get(start_id) != host:
            self._hosts[start_id] = host
            self._filter()

    def forget(self, start_id: int) -> None:
        if self._hosts.pop(start_id, None) is not None:
            self._filter()

    def on_controller_lost(self) -> None:
        """Word that a peer has gone may be lost with it."""
        for start_id in list(self._hosts):
            self.forget(start_id)

    def _filter(self) -> None:
        self._outbox.access.append(Admit(frozenset(self._hosts.values())))
