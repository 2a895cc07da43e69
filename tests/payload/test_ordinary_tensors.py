"""A loaded tensor is as a plain dict's would be, whatever torch was doing at its first access."""

import contextlib

import pytest
import torch

from disagg_transfer.payload.small import unpack_value
from disagg_transfer.payload.values import Values
from tests.payload.helpers import as_tensor, assert_arrived, pack

SENT = torch.arange(24.0).view(4, 6)


@contextlib.contextmanager
def setting(change, value, usual):
    change(value)
    try:
        yield
    finally:
        change(usual)


def within(make_context):
    def run(load):
        with make_context():
            return load()

    return run


def inside(transform):
    def run(load):
        loaded = []
        transform(lambda weight: loaded.append(load()) or weight.sum())(torch.ones(2))
        return loaded[0]

    return run


MODES = {
    "none": within(contextlib.nullcontext),
    "inference": within(torch.inference_mode),
    "no grad": within(torch.no_grad),
    "default device": within(lambda: torch.device("meta")),
    "default dtype": within(lambda: setting(torch.set_default_dtype, torch.float64, torch.float32)),
    "autocast": within(lambda: torch.autocast("cpu")),
    "fake tensors": within(lambda: torch._subclasses.FakeTensorMode()),
    "grad": inside(torch.func.grad),
    "vmap": inside(torch.func.vmap),
}
# Each has a payload, how it is read, and what must come.
READS = {
    "input": (SENT, lambda data: Values([data])["value"], SENT),
    "flat": (SENT[0], lambda data: Values([data])["value"], SENT[0]),
    "scalar": (SENT[0, 1], lambda data: Values([data])["value"], SENT[0, 1]),
    "empty": (SENT[:0], lambda data: Values([data])["value"], SENT[:0]),
    "small value": ([SENT], lambda data: unpack_value(data)[0], SENT),
    "rows": (SENT, lambda data: Values([data], rank=1, ranks=2).shard("value", 0), SENT[2:]),
    "no rows": (SENT, lambda data: Values([data]).shard("value", 0, start=4, length=0), SENT[4:]),
    "columns": (SENT, lambda data: Values([data], rank=1, ranks=2).shard("value", 1), SENT[:, 3:]),
}


def assert_ordinary(tensor, expected):
    assert_arrived(tensor, expected)
    assert not tensor.is_inference() and tensor._base is None and tensor.is_cpu
    assert (tensor.storage_offset(), tensor.untyped_storage().nbytes()) == (0, tensor.nbytes)
    weight = torch.ones((), requires_grad=True)
    tensor.add_(1).mul_(weight).sum().backward()
    assert weight.grad == (expected + 1).sum()
    tensor.detach_()


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
@pytest.mark.parametrize(("sent", "read", "expected"), READS.values(), ids=READS)
def test_a_tensor_from_host_memory_is_ordinary(mode, sent, read, expected):
    data = pack({"value": sent})
    assert_ordinary(mode(lambda: read(data)), expected)


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_a_tensor_copied_from_a_device_pool_is_ordinary(mode):
    values = Values([as_tensor(pack({"value": SENT}))])
    assert_ordinary(mode(lambda: values["value"]), SENT)


def test_loading_leaves_the_modes_as_they_were():
    values = Values([pack({"value": SENT})])
    with torch.inference_mode(), torch.device("meta"):
        values["value"]
        assert torch.is_inference_mode_enabled() and not torch.is_grad_enabled() and torch.ones(1).is_meta
