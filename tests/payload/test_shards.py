"""Ranks write their own pieces of one slot, and read their own parts of it."""

import numpy as np
import pytest
import torch

from disagg_transfer.errors import PayloadError
from disagg_transfer.payload.markers import Pages, Shard
from disagg_transfer.payload.packer import Packer
from disagg_transfer.payload.values import Values
from tests.payload.helpers import STALE, as_tensor, assert_arrived, pack, round_trip, stale_slot

WHOLE = torch.randn(3, 10, 7).bfloat16()


def lay_out(values_by_rank):
    packers = [Packer(values, shards_only=rank > 0) for rank, values in enumerate(values_by_rank)]
    pieces = [packer.pieces for packer in packers]
    sizes = [packer.lay_out(pieces, rank) for rank, packer in enumerate(packers)]
    return packers, sizes[0]


def pack_ranks(values_by_rank):
    """Also checks that exactly one rank writes each byte, so that their order cannot matter."""
    packers, size = lay_out(values_by_rank)
    slot, in_tensor, writers = stale_slot(size), stale_slot(size), np.zeros(size, int)
    for packer in packers:
        alone, other = stale_slot(size), bytearray(size)
        for target in (slot, alone, other):
            packer.write(memoryview(target), 0)
        packer.write(as_tensor(in_tensor), 0)
        writers += (np.array(alone) != STALE) | (np.array(other) != 0)
    assert (writers == 1).all()
    assert slot == in_tensor
    return slot


@pytest.mark.parametrize(("senders", "receivers"), [(1, 4), (4, 1), (2, 3), (8, 2)])
@pytest.mark.parametrize(("dim_out", "dim_in"), [(1, 1), (0, 2), (-1, 0)])
def test_any_ranks_reshard_to_any_others(senders, receivers, dim_out, dim_in):
    def layers(tensor, wrap):
        return [(wrap(tensor), wrap(tensor.float().numpy())), None, {3: wrap(-tensor)}]

    payload = pack_ranks(
        [
            {"rank": torch.tensor(rank), "kv": layers(piece, lambda data: Shard(data, dim_out))}
            for rank, piece in enumerate(WHOLE.tensor_split(senders, dim_out))
        ]
    )
    assert_arrived(dict(Values([payload])), {"rank": torch.tensor(0), "kv": layers(WHOLE, lambda data: data)})
    for rank, part in enumerate(WHOLE.tensor_split(receivers, dim_in)):
        for parts in ([payload], [as_tensor(payload)]):
            values = Values(parts, rank=rank, ranks=receivers)
            assert_arrived(values.shard("kv", dim_in), layers(part, lambda data: data))


@pytest.mark.parametrize(
    "extents",
    [[(0, 5), (0, 5), (5, 10), (5, 10)], [(4, 10), (0, 6), (2, 3)], [(0, 10), (0, 10)], [(3, 3), (0, 10)]],
)
def test_pieces_may_overlap_and_come_in_any_order(extents):
    payload = pack_ranks([{"x": Shard(WHOLE[:, a:b], 1, start=a, total=10)} for a, b in extents])
    assert_arrived(Values([payload])["x"], WHOLE)


def test_ranks_may_order_their_keys_differently():
    left, right = WHOLE.tensor_split(2)
    payload = pack_ranks(
        [{"a": Shard(left, 0), "b": Shard(right, 0)}, {"b": Shard(left, 0), "a": Shard(right, 0)}]
    )
    assert_arrived(dict(Values([payload])), {"a": WHOLE, "b": torch.cat([right, left])})


def test_other_ranks_values_are_ignored():
    payload = pack_ranks([{"x": Shard(WHOLE, 0, total=3), "y": 1}, None, {"y": object(), 1.5: {"\ud800"}}])
    assert_arrived(dict(Values([payload])), {"x": WHOLE, "y": 1})
    assert pack_ranks([{"y": WHOLE}, None]) == Packer({"y": WHOLE}).to_bytes(0)


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_pages_can_be_sharded(dim):
    pages = [7, 0, 3, 4]
    if dim == 1:
        pieces = [Pages(WHOLE, pages[:1], dim=1), Pages(WHOLE, pages[1:], dim=1)]
    else:
        pieces = [Pages(cache, pages, dim=1) for cache in WHOLE.tensor_split(2, dim)]
    payload = pack_ranks([{"x": Shard(piece, dim)} for piece in pieces])
    assert_arrived(Values([payload])["x"], WHOLE[:, pages])


def test_a_single_rank_must_cover_its_tensor():
    assert_arrived(round_trip([WHOLE, Shard(WHOLE, 1), Shard(WHOLE.mT, 0)]), [WHOLE, WHOLE, WHOLE.mT])
    with pytest.raises(PayloadError, match="no piece covers 10 to 20"):
        Packer({"x": Shard(WHOLE, 1, total=20)}).lay_out()


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (Shard(WHOLE, 0), Shard(WHOLE.half(), 0), "dtype float16"),
        (Shard(WHOLE, 0), Shard(WHOLE[:, 1:], 0), "shape"),
        (Shard(WHOLE, 0), Shard(WHOLE[0], 0), "shape"),
        (Shard(WHOLE, 0), Shard(WHOLE, 1), "divides dim 1"),
        (Shard(WHOLE, 0, total=6), Shard(WHOLE, 0, total=7), "disagree on the total"),
        (Shard(WHOLE, 0, total=5), Shard(WHOLE, 0), "past the total"),
        (Shard(WHOLE, 0), Shard(WHOLE, 0, start=4), "no piece covers 3 to 4"),
        (Shard(WHOLE, 0), WHOLE, "rank 1 returned no Shard"),
        (WHOLE, Shard(WHOLE, 0), "rank 0 did not"),
    ],
)
def test_every_rank_refuses_pieces_that_do_not_fit(first, second, message):
    packers = [Packer({"x": [first]}), Packer({"x": [second]}, shards_only=True)]
    for rank, packer in enumerate(packers):
        with pytest.raises(PayloadError, match=rf"^payload\['x'\]\[0\]: .*{message}"):
            packer.lay_out([packer.pieces for packer in packers], rank)


def test_a_rank_can_choose_its_part():
    values = Values([pack({"x": WHOLE})], rank=1, ranks=2)
    assert_arrived(values.shard("x", 1, start=2, length=3), WHOLE[:, 2:5])
    for wrong in ({"dim": 3}, {"dim": 1, "start": 8, "length": 3}, {"dim": 1, "start": -1}):
        with pytest.raises(PayloadError, match=r"^inputs\['x'\]: .*outside"):
            values.shard("x", **wrong)
