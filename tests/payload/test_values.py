"""Inputs are lazy views, and hold their memory exactly as long as they are held."""

import gc
import mmap
import weakref

import numpy as np
import pytest
import torch

from disagg_transfer.errors import DisaggError
from disagg_transfer.payload.packer import Packer
from disagg_transfer.payload.values import Values
from disagg_transfer.payload.views import ordinary_zeros, size_of, view_as
from tests.payload.helpers import as_tensor, pack

SENT = {"tensor": torch.zeros(4, 4), "array": np.zeros((4, 4)), "flat": torch.zeros(4), "text": "a" * 5000}


@pytest.fixture(autouse=True)
def only_reference_counts():
    gc.disable()
    yield
    gc.enable()


def mapped_values():
    payload = pack(SENT)
    mapping = mmap.mmap(-1, len(payload))
    mapping[:] = payload
    with memoryview(mapping) as part:
        return Values([part]), weakref.ref(mapping)


KEEPERS = {
    "tensor": lambda values: values["flat"],
    "view": lambda values: values["tensor"].t()[1].detach(),
    "numpy": lambda values: values["tensor"].numpy()[1],
    "storage": lambda values: values["tensor"].untyped_storage(),
    "array": lambda values: values["array"][1:].T,
    "from numpy": lambda values: torch.from_numpy(values["array"]),
    "shard": lambda values: values.shard("tensor", 0),
}


@pytest.mark.parametrize("keep", KEEPERS.values(), ids=KEEPERS)
def test_the_mapping_lives_until_its_last_view_goes(keep):
    values, mapping = mapped_values()
    kept = keep(values)
    values.close()
    assert mapping() is not None
    del kept
    assert mapping() is None


def test_nothing_else_holds_the_mapping():
    values, mapping = mapped_values()
    text = values["text"]
    Packer(values).to_bytes(0)
    del values
    assert mapping() is None
    assert text == SENT["text"]


def test_values_load_once_and_on_demand():
    values = Values([pack(SENT)])
    assert (list(values), len(values), "array" in values, "other" in values) == (list(SENT), 4, True, False)
    assert values.load_s == 0
    assert values["tensor"] is values["tensor"]
    assert values.load_s > 0
    assert values.get("other") is None


@pytest.mark.parametrize(
    ("wrap", "shared"),
    [(memoryview, True), (as_tensor, False), (lambda b: memoryview(b).toreadonly(), False)],
)
@pytest.mark.parametrize("key", ["tensor", "array"])
def test_only_writable_buffers_are_handed_out_as_views(wrap, shared, key):
    payload = pack(SENT)
    Values([wrap(payload)])[key][0, 0] = 1
    assert Values([payload])[key][0, 0] == shared


@pytest.mark.parametrize(
    "use", [len, list, lambda v: v["flat"], lambda v: "a" in v, lambda v: v.shard("flat", 0)]
)
def test_closed_values_say_so(use):
    values = Values([pack(SENT)])
    values["flat"]
    values.close()
    values.close()
    with pytest.raises(DisaggError, match="ended or released"):
        use(values)


@pytest.mark.parametrize("dtype", [torch.bfloat16, np.float16, np.dtype("i2")])
@pytest.mark.parametrize("shape", [(2, 3), (), (0, 2), torch.Size([5])])
def test_an_empty_lies_at_the_start_of_its_buffer(dtype, shape):
    buffer = bytearray(64)
    view, ordinary = view_as(buffer, shape, dtype), ordinary_zeros(shape, dtype)
    assert (type(view), view.shape, view.dtype) == (type(ordinary), shape, ordinary.dtype)
    view[...] = -1
    assert len(buffer.rstrip(b"\0")) == size_of(shape, dtype) == ordinary.nbytes
