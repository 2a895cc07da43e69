"""What a handler wraps around a tensor to send part of it, or around its output to say who gets it."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any


@dataclass(frozen=True, slots=True, eq=False)
class Pages:
    """Chosen pages of one layer's KV cache, to put in a payload without first gathering them.

        return {"kv": [Pages(layer, block_table) for layer in cache]}

    They arrive as the tensor `cache.index_select(dim, pages)`, which `job.load_pages` can copy into another
    cache. The pages are read when the payload is sent, not when this object is made.

    Args:
        cache: One layer's tensor or array.
        pages: The page numbers, in order, as a flat sequence or tensor of integers.
        dim: The dimension of the pages.
    """

    cache: Any
    pages: Any
    _: KW_ONLY
    dim: int = 0


@dataclass(frozen=True, slots=True, eq=False)
class Shard:
    """This rank's piece of a tensor that is divided among a role's ranks.

        return {"kv": Shard(my_heads, dim=1)}  # on every rank

    The pieces arrive as one whole tensor, which `job.shard` can cut again for any number of ranks. They may
    differ in their length along `dim`, but not in dtype or in other dimensions.

    Args:
        tensor: This rank's piece: a tensor, an array or a Pages.
        dim: The dimension along which the whole tensor is divided.
        start: The index along `dim` at which this piece begins. By default the pieces follow one another in
            rank order. Placed pieces may overlap, as replicated heads do, but must leave no gap.
        total: The whole tensor's length along `dim`. If one rank gives it, a rank other than 0 may leave its
            Shard out.
    """

    tensor: Any
    dim: int
    _: KW_ONLY
    start: int | None = None
    total: int | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Spread:
    """An output that runs the next role once for each of several payloads, on any of its workers.

        return Spread([{"window": window} for window in windows])

    Each run is a part, whose index is `job.part`. The role after that finds the parts' outputs in
    `job.sources`, as a list in the same order. A role that runs in parts cannot be the last role.

    Args:
        parts: A list or tuple of up to 1,024 dicts. An empty one skips the next role.
    """

    parts: Sequence[Mapping[str, Any]]


@dataclass(frozen=True, slots=True, eq=False)
class Route:
    """An output that gives each named follower its own payload, and the other followers nothing.

        return Route({"vision": {"image": image}, "text": {"prompt": prompt}})

    `Route({"@client": {...}})` ends the request with that result, and cancels whatever still runs for it.
    Such a Route can name no other role.

    Args:
        payloads: A dict or a Spread for each follower, by the name of its role.
    """

    payloads: Mapping[str, Mapping[str, Any] | Spread]
