"""One request's events: those that wait to be read, and what a role's next attempt has to repeat."""

from collections import deque
from copy import copy
from dataclasses import dataclass, field
from typing import Any, NoReturn

from disagg_transfer.client.event_hashes import EventHashes
from disagg_transfer.errors import Overloaded, Restarted
from disagg_transfer.payload.small import unpack_value
from disagg_transfer.system.limits import BACKLOG_BYTES, CLIENT_WINDOW_BYTES
from disagg_transfer.wire import client as wire
from disagg_transfer.wire.small_values import chained_checksum

_OVERHEAD_BYTES = 200


@dataclass(frozen=True, slots=True)
class Event:
    """A value that a handler emitted, or a chunk that the last role streamed.

    Attributes:
        role: The role that sent it.
        attempt: Which attempt of that role sent it, counted from 1. With `events(restarts=True)`, an event
            with a higher attempt replaces the role's earlier events.
        value: The value, with any tensors on the CPU.
    """

    role: str
    attempt: int
    value: Any


def unpacked(event: wire.Event) -> Event:
    return Event(event.role, event.attempt, unpack_value(event.value))


@dataclass(slots=True)
class _Read:
    """What the caller has read of one role."""

    shown_attempt: int
    attempt: int  # the latest that has emitted all of it
    hashes: EventHashes = field(default_factory=EventHashes)
    is_discarded: bool = False  # Restarted has told the caller to discard it


@dataclass(slots=True)
class _Replay:
    """A new attempt that has not yet caught up. Its events are kept, in case it turns out to differ."""

    attempt: int
    hashes: EventHashes = field(default_factory=EventHashes)
    events: list[wire.Event] = field(default_factory=list)
    size_bytes: int = 0


class Events:
    def __init__(self) -> None:
        self._welcome: wire.Welcome | None = None
        self._unread: deque[wire.Event] = deque()
        self.unread_bytes = 0
        self._owed_bytes = 0  # what has arrived, and has not been acknowledged to the controller
        self._lost = False  # whether events have been dropped because too many went unread
        self._succeeded = False
        self._arrived: dict[str, int] = {}  # by role: the highest attempt
        self._received: dict[str, wire.Received] = {}  # by role: the events of that attempt
        self._floors: dict[str, int] = {}  # by role: what is added to the controller's count
        self._alive: dict[str, int] = {}  # by role: every attempt below this one has been replaced
        self._read: dict[str, _Read] = {}
        self._replays: dict[str, _Replay] = {}
        self._restarted_role: str | None = None

    def on_sent(self, welcome: wire.Welcome) -> None:
        """From now on the controller counts attempts from those that have arrived, which it calls 0."""
        self._welcome = welcome
        self._floors = dict(self._arrived)
        self._owed_bytes = 0

    @property
    def received(self) -> dict[str, wire.Received]:
        """A new controller goes on after these."""
        return {role: copy(each) for role, each in self._received.items()}

    def on_event(self, event: wire.Event) -> None:
        self._owed_bytes += len(event.value)
        if self.unread_bytes + _size(event) > BACKLOG_BYTES:
            self._lost = True
        if self._lost:
            return
        event.attempt += self._floors.get(event.role, 0)
        if event.attempt != self._arrived.get(event.role):
            self._arrived[event.role] = event.attempt
            self._alive[event.role] = event.attempt
            self._received[event.role] = wire.Received(event.attempt, 0, 0)
            for later_role in self._roles_after(event.role):
                self._alive[later_role] = self._arrived.get(later_role, 0) + 1
        received = self._received[event.role]
        received.count += 1
        received.checksum = chained_checksum(received.checksum, event.value)
        self._unread.append(event)
        self.unread_bytes += _size(event)

    @property
    def is_paced(self) -> bool:
        return bool(self._welcome and self._welcome.paced)

    def acknowledge(self, ahead_bytes: float) -> int:
        """How many bytes to tell the controller of, if they are worth a message. Some may be unread."""
        size = self._owed_bytes
        if not self._lost:
            size -= int(max(self.unread_bytes - ahead_bytes, 0))
        if size < CLIENT_WINDOW_BYTES // 8 or not self.is_paced:
            return 0
        self._owed_bytes -= size
        return size

    def on_result(self, attempts: dict[str, int]) -> None:
        """Only this tells of an attempt that emitted nothing."""
        self._succeeded = True
        if self._lost:
            return
        for role in self._arrived:
            self._alive[role] = max(self._alive[role], self._floors.get(role, 0) + attempts.get(role, 1))

    def take(self, *, restarts: bool) -> wire.Event | None:
        """Returns None if no event is there now."""
        event = self._take_any() if restarts else self._take_new()
        if event is None:
            if self._lost:
                raise Overloaded(
                    f"over {BACKLOG_BYTES >> 20} MiB of events went unread, so later ones were dropped"
                )
            return None
        read = self._read.get(event.role)
        if read is None or read.attempt != event.attempt:
            read = _Read(event.attempt, event.attempt)
            self._read[event.role] = read
        read.hashes.add(event.value)
        event.attempt = read.shown_attempt
        return event

    def _take_any(self) -> wire.Event | None:
        for role, replay in reversed(list(self._replays.items())):
            if replay.size_bytes > BACKLOG_BYTES:
                raise Overloaded(f"over {BACKLOG_BYTES >> 20} MiB of this attempt were dropped as repeats")
            self._unread.extendleft(reversed(replay.events))
            self.unread_bytes += replay.size_bytes
            del self._replays[role]
        if self._unread:
            return self._pop()
        # No event can tell of an attempt that emitted none.
        for role in self._outdated_roles():
            if not self._read[role].is_discarded:
                self._raise_restarted(role)
        return None

    def _take_new(self) -> wire.Event | None:
        if self._restarted_role:
            self._raise_restarted(self._restarted_role)
        while self._unread:
            role = self._unread[0].role
            attempt = self._unread[0].attempt
            self._drop_replaced_replays()
            if attempt < self._alive[role]:
                self._pop()
                continue
            for replaying in self._replays:
                if role in self._roles_after(replaying):  # so that one ended with fewer events than were read
                    self._raise_restarted(replaying)
            read = self._read.get(role)
            if read is None or read.attempt == attempt:
                return self._pop()
            self._compare(self._pop(), read)
        for role in self._outdated_roles():
            self._raise_restarted(role)
        return None

    def _outdated_roles(self) -> list[str]:
        """The roles whose last-read attempt has been replaced. That is known once the result is there."""
        if not self._succeeded or self._lost:
            return []
        return [role for role, read in self._read.items() if read.attempt < self._alive[role]]

    def _compare(self, event: wire.Event, read: _Read) -> None:
        replay = self._replays.setdefault(event.role, _Replay(event.attempt))
        replay.hashes.add(event.value)
        replay.events.append(event)
        replay.size_bytes += _size(event)
        if replay.size_bytes > BACKLOG_BYTES:
            replay.events.clear()
        if not read.hashes.may_begin_with(replay.hashes):
            self._raise_restarted(event.role)
        if replay.hashes.length == read.hashes.length:
            read.attempt = self._replays.pop(event.role).attempt

    def _drop_replaced_replays(self) -> None:
        for role in [role for role, replay in self._replays.items() if replay.attempt < self._alive[role]]:
            del self._replays[role]

    def _roles_after(self, role: str) -> list[str]:
        assert self._welcome
        roles = self._welcome.roles
        after = self._welcome.after
        found = [role]
        for later in roles[roles.index(role) + 1 :]:
            if not after or not set(found).isdisjoint(after[later]):
                found.append(later)
        return found[1:]

    def _pop(self) -> wire.Event:
        self.unread_bytes -= _size(self._unread[0])
        return self._unread.popleft()

    def _raise_restarted(self, role: str) -> NoReturn:
        self._restarted_role = role
        self._read[role].is_discarded = True
        raise Restarted(
            f"role {role} ran again, and its events differ from those that were read. Discard them: "
            "`events(restarts=True)` goes on from the new attempt's first, and `result()` is not affected",
            role,
        )


def _size(event: wire.Event) -> int:
    return len(event.value) + _OVERHEAD_BYTES
