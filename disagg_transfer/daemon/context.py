"""What all parts of the daemon's core share: the time, the memory, and what is going out."""

import logging
import random
from collections.abc import Callable
from dataclasses import dataclass, field

from disagg_transfer import libc
from disagg_transfer.canary import patterns
from disagg_transfer.canary.checksums import checksums_of, effort
from disagg_transfer.canary.perturbation import Perturber
from disagg_transfer.config import Config, RoleConfig
from disagg_transfer.daemon.commands import Access, Command, Fill, Hash
from disagg_transfer.daemon.layout import Layout
from disagg_transfer.daemon.slots import Slot, drop, hold
from disagg_transfer.limits import MIB
from disagg_transfer.logs import about
from disagg_transfer.pool.segment import Segment, Span
from disagg_transfer.wire.common import Message, Origin, PhaseObserver, Violation
from disagg_transfer.wire.local import Shared, Unshared
from disagg_transfer.wire.worker import Counters, Violated

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Context:
    config: Config
    role: RoleConfig
    origin: Origin
    pid: int
    transport: str
    session: str  # Mooncake's; empty until it has started
    random: random.Random
    send_segment: int
    receive_segment: int
    memory: dict[int, Segment]
    windows: dict[int, int]  # by segment: its address for Mooncake
    now: float = 0.0
    hash_in_place_bytes: int = MIB + MIB // 2  # less than this is hashed sooner than a thread wakes
    on_job_done: PhaseObserver | None = None
    network: str = ""
    registered: bool = False
    worker_timeout_s: float = 5.0
    counters: Counters = field(default_factory=Counters)
    to_controller: list[Message] = field(default_factory=list)
    to_peers: list[tuple[str, Message]] = field(default_factory=list)  # by address
    to_links: list[tuple[int, Message]] = field(default_factory=list)  # by Unix connection
    access: list[Access] = field(default_factory=list)
    commands: list[Command] = field(default_factory=list)
    hashing: dict[Hash, tuple[float, int]] = field(default_factory=dict)  # since when, and arrivals by then
    shared: dict[int, set[int]] = field(default_factory=dict)  # by link: the segments that it has

    def __post_init__(self) -> None:
        self.layout = Layout.of(self.config, self.role)
        if self.role.pool_device != "cpu":
            self.hash_in_place_bytes = 0  # every read is a copy from the GPU
        self.concurrency = 1 if self.role.handler else self.role.concurrency
        self.shares_memory = self.config.transfer.same_host and self.role.pool_device == "cpu"
        self.canary_on = self.config.canary.mode != "off"
        self.perturber = Perturber(self.config.perturbation, self.origin.worker, self.counters.injected)
        # Ids start at random, so that none is mistaken for one from another daemon or start.
        self._last_id = self.random.getrandbits(62)

    def new_id(self) -> int:
        self._last_id += 1
        return self._last_id

    def tell_controller(self, message: Message) -> None:
        if self.registered:
            self.to_controller.append(message)

    def span(self, slots: list[Slot]) -> Span:
        return Span([(self.memory[slot.segment], slot.offset, slot.size) for slot in slots])

    def hash(self, slots: list[Slot], sampled: bool, then: Callable[[bytes], None]) -> None:
        """`then` runs while the slots are still held, perhaps at once."""
        span, held = self.span(slots), hold(slots)

        def hashed(checksums: bytes) -> None:
            self.hashing.pop(command, None)
            then(checksums)
            drop(held)

        command = Hash(span, sampled, hashed)
        if self.hash_in_place_bytes and effort(span, sampled) <= self.hash_in_place_bytes:
            hashed(checksums_of(span, sampled))
        else:
            self.hashing[command] = self.now, self.counters.arrivals
            self.commands.append(command)

    def clear(self, segment: int, ranges: list[tuple[int, int]], then: Callable[[], None]) -> None:
        """Zeroes each (start, end). The caller must keep others out of them until `then`."""
        views = [self.memory[segment].read(start, end - start) for start, end in ranges]

        def work() -> None:
            for view in views:
                libc.clear(view)

        self._fill(sum(map(len, views)), work, then)

    def copy(self, sources: list[Slot], target: Slot, then: Callable[[], None]) -> None:
        """`then` runs while the slots are still held, perhaps at once."""
        held, into = hold([*sources, target]), self.memory[target.segment].read(target.offset, target.size)
        pieces = list(self.span(sources).pieces(0, target.size))

        def work() -> None:
            position = 0
            for piece in pieces:
                libc.copy(into[position : position + len(piece)], piece)
                position += len(piece)

        def copied() -> None:
            then()
            drop(held)

        self._fill(target.size, work, copied)

    def _fill(self, size: int, work: Callable[[], None], then: Callable[[], None]) -> None:
        if size <= self.hash_in_place_bytes:
            work()
            then()
        else:
            self.commands.append(Fill(work, lambda _: then()))

    def guard(self, slot: Slot) -> Slot:
        if self.canary_on:
            patterns.write_guards(self.memory[slot.segment], slot.offset, slot.size)
            slot.guarded = True
        return slot

    def check_guards(self, slot: Slot) -> Violation | None:
        return (
            patterns.check_guards(self.memory[slot.segment], slot.offset, slot.size) if slot.guarded else None
        )

    def record(self, violation: Violation | None, request_id: str = "", peer: str = "") -> None:
        if violation:
            violation.worker, violation.request_id, violation.peer = self.origin.worker, request_id, peer
            self.counters.violations += 1
            log.error("%s", violation, extra=about(request_id))
            self.tell_controller(Violated(violation))

    def share(self, link: int, segment: int, lasting: bool) -> None:
        known = self.shared.setdefault(link, set())
        if segment not in known:
            known.add(segment)
            self.to_links.append((link, Shared(segment, self.memory[segment].size, lasting)))

    def unshare(self, segment: int) -> None:
        for link, known in self.shared.items():
            if segment in known:
                known.remove(segment)
                self.to_links.append((link, Unshared(segment)))
