"""What the daemon's core asks its server to do. The server reports back through `then`."""

from collections.abc import Callable
from dataclasses import dataclass

from disagg_transfer.pool.segment import Span
from disagg_transfer.wire.common import Origin
from disagg_transfer.wire.peer import Destination, Outcome


@dataclass(slots=True, eq=False)
class Hash:
    span: Span
    sampled: bool
    then: Callable[[bytes], None]


@dataclass(slots=True)
class Fill:
    """Clears or copies memory, on a thread."""

    work: Callable[[], None]
    then: Callable[[None], None]


@dataclass(slots=True)
class Write:
    destination: Destination
    ranges: list[tuple[int, int, int]]  # local address, remote address, size
    then: Callable[[tuple[Outcome, str]], None]


@dataclass(slots=True)
class OpenSegment:
    """Allocates a segment, adds it to `memory` and opens its window."""

    segment: int
    size: int
    then: Callable[[int | str], None]  # the window's address, or why not


@dataclass(slots=True)
class CloseSegment:
    segment: int
    window: int
    fence: bool
    then: Callable[[None], None]


@dataclass(slots=True)
class OpenWindow:
    """Gives Mooncake a further address for a segment."""

    segment: int
    then: Callable[[int | str], None]


@dataclass(slots=True)
class RetireWindow:
    window: int
    then: Callable[[None], None]


@dataclass(slots=True)
class StartEngine:
    then: Callable[[tuple[str, str]], None]  # its session, or else why it did not start


@dataclass(slots=True)
class Reach:
    """Connects to another daemon's Unix socket."""

    origin: Origin
    then: Callable[[int | None], None]  # the link, if it is on this host


@dataclass(slots=True)
class Unmap:
    """Lets go of a borrowed segment."""

    segment: int


@dataclass(slots=True)
class ReplaceRunners:
    pass


@dataclass(slots=True)
class Reconnect:
    """The connection to the controller is of no more use."""


@dataclass(slots=True)
class Exit:
    reason: str


Command = (
    (Hash | Fill | Write | StartEngine | Reach | Unmap)
    | (OpenSegment | CloseSegment | OpenWindow | RetireWindow)
    | (ReplaceRunners | Reconnect | Exit)
)


# Changes to what peers can reach. They take effect before the messages of the same step go out.


@dataclass(slots=True)
class Expose:
    address: int
    size: int


@dataclass(slots=True)
class Conceal:
    address: int


@dataclass(slots=True)
class Admit:
    hosts: frozenset[str]  # and no others


Access = Expose | Conceal | Admit
