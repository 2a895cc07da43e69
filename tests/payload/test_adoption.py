"""A buffer from `job.empty` becomes a part of the payload when that sends no stale byte."""

import numpy as np
import pytest
import torch

from disagg_transfer.payload.format import aligned
from disagg_transfer.payload.markers import Pages, Shard
from disagg_transfer.payload.packer import Packer
from disagg_transfer.payload.values import Values
from disagg_transfer.payload.views import size_of, view_as
from tests.payload.helpers import STALE, as_tensor, assert_arrived, stale_slot


class Pool:
    def __init__(self):
        self.buffers = []
        self.empties = []

    def empty(self, shape, dtype=torch.float32):
        self.buffers.append(buffer := stale_slot(aligned(size_of(shape, dtype))))
        self.empties.append((as_tensor(buffer).data_ptr() if buffer else 0, len(buffer)))
        view = view_as(buffer, shape, dtype)
        view[...] = len(self.buffers)
        return view

    def send(self, values):
        """Returns what was adopted, the own part's size, and what arrives."""
        packer = Packer(values, empties=self.empties)
        parts = [bytearray(self.buffers[index]) for index in packer.adopted]  # final already
        own, seen = stale_slot(packer.lay_out()), bytearray()
        packer.write(memoryview(own), 0, seen.extend)
        assert seen == own
        assert b"".join([*parts, own]) == packer.to_bytes(0)
        assert bytes([STALE] * 4) not in packer.to_bytes(0)
        return packer.adopted, len(own), dict(Values([*parts, own]))


def test_returned_empties_are_not_copied():
    pool = Pool()
    array, _, tensor, nothing = pool.empty(999, np.int16), pool.empty(5), pool.empty((30, 33)), pool.empty(0)
    sent = {"tensor": tensor.view(33, 30), "own": torch.ones(3), "array": [array], "nothing": nothing}
    adopted, own_size, got = pool.send(sent)
    assert (adopted, own_size < 256) == ([0, 2], True)
    assert_arrived(got, sent)


def test_tensors_that_cover_a_buffer_together_adopt_it():
    pool = Pool()
    rows = pool.empty((4, 16))
    rows += torch.arange(4)[:, None]
    sent = {"rows": list(rows)[::-1]}
    adopted, _, got = pool.send(sent)
    assert adopted == [0]
    assert_arrived(got, sent)


PARTIAL = {
    "the start": lambda tensor: tensor[:2],
    "the end": lambda tensor: tensor[2:],
    "a gap": lambda tensor: [tensor[0], tensor[2:]],
    "transposed": lambda tensor: tensor.t(),
    "unaligned": lambda tensor: [tensor.view(-1)[:3], tensor.view(-1)[3:]],
    "padding that another value reads": lambda tensor: [tensor.view(-1)[:-1], tensor[:, -1]],
}


@pytest.mark.parametrize("cut", PARTIAL.values(), ids=PARTIAL)
def test_anything_less_is_copied_and_left_alone(cut):
    pool = Pool()
    tensor = pool.empty((4, 16))
    adopted, _, got = pool.send({"x": cut(tensor)})
    assert adopted == []
    assert_arrived(got["x"], cut(torch.ones(4, 16)))
    assert (tensor == 1).all()


def test_other_uses_of_an_adopted_buffer_are_copies():
    pool = Pool()
    tensor = pool.empty((4, 16))
    adopted, _, got = pool.send({"a": tensor, "b": tensor, "c": Pages(tensor, [1]), "d": Shard(tensor, 0)})
    got.pop("a").zero_()
    assert adopted == [0]
    assert_arrived(got, {"b": tensor, "c": tensor[:1], "d": tensor})


def test_other_ranks_need_not_know_what_rank_0_adopted():
    pool = Pool()
    kept = pool.empty(100)
    first = Packer({"kept": kept, "x": Shard(torch.zeros(3), 0)}, empties=pool.empties)
    second = Packer({"x": Shard(torch.ones(2), 0)}, shards_only=True)
    pieces = [first.pieces, second.pieces]
    own = memoryview(stale_slot(first.lay_out(pieces, 0)))
    second.lay_out(pieces, 1)
    first.write(own, 0)
    second.write(own, 0)
    assert_arrived(dict(Values([*pool.buffers, own])), {"kept": kept, "x": torch.tensor([0.0, 0, 0, 1, 1])})
