"""What a handler wraps around a tensor to send part of it, or around its output to say who gets it."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any


@dataclass(frozen=True, slots=True, eq=False)
class Pages:
    """Chosen pages of one layer's cache. They arrive as `cache.index_select(dim, pages)`."""

    cache: Any
    pages: Any
    _: KW_ONLY
    dim: int = 0


@dataclass(frozen=True, slots=True, eq=False)
class Shard:
    """This rank's piece of a tensor that is divided along `dim`.

    By default the pieces follow one another in rank order. `start` places this one, and pieces
    may then overlap, as replicated heads do. `total` is the whole tensor's length along `dim`.
    """

    tensor: Any
    dim: int
    _: KW_ONLY
    start: int | None = None
    total: int | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Spread:
    """Runs a follower once for each of these payloads. The roles after it get its outputs as a list."""

    parts: Sequence[Mapping[str, Any]]


@dataclass(frozen=True, slots=True, eq=False)
class Route:
    """Gives each named follower its own payload, and the others nothing. "@client" ends the request."""

    payloads: Mapping[str, Mapping[str, Any] | Spread]
