"""When Mooncake's ports open, and to whom. They have no authentication, so: late, and to few."""

from collections.abc import Callable

from disagg_transfer.daemon.commands import Admit, StartEngine
from disagg_transfer.daemon.context import Context

Opened = Callable[[str], None]  # told why not, or nothing


class DataPorts:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._hosts: dict[int, str] = {}  # by a peer's start id: the address that its connections come from
        self._waiting: list[Opened] = []

    @property
    def opening(self) -> bool:
        return bool(self._waiting)

    def are_open_to(self, start_id: int) -> bool:
        return start_id in self._hosts and bool(self._context.session)

    def open(self, then: Opened) -> None:
        if self._context.session:
            then("")
            return
        if not self._waiting:
            self._context.commands.append(StartEngine(self._on_started))
        self._waiting.append(then)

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
        self._context.access.append(Admit(frozenset(self._hosts.values())))

    def _on_started(self, result: tuple[str, str]) -> None:
        self._context.session, why_not = result
        waiting, self._waiting = self._waiting, []
        for then in waiting:
            then(why_not and f"Mooncake did not start on {self._context.origin.worker}: {why_not}")
