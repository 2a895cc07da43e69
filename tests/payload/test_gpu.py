"""Copies to and from a GPU are ordered against the caller's stream."""

import mmap

import pytest
import torch

from disagg_transfer.errors import DisaggError
from disagg_transfer.payload import gpu, shares
from disagg_transfer.payload.checksums import checksums_of
from disagg_transfer.payload.markers import Pages, Shard
from disagg_transfer.payload.packer import Packer
from disagg_transfer.payload.span import Span
from disagg_transfer.payload.values import Values
from disagg_transfer.system.limits import MIB
from tests.large.gpu_handlers import keep_the_stream_busy, late, layouts
from tests.payload.helpers import as_tensor, assert_arrived, pack
from tests.runner.helpers import in_background, noise

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:ComplexHalf support")]


@pytest.fixture
def slot():
    memory = memoryview(mmap.mmap(-1, 64 * MIB))
    address = as_tensor(memory).data_ptr()
    gpu.pin(address, len(memory))
    yield memory
    gpu.unpin(address)


def stage(values, slot):
    packer = Packer(values)
    part = slot[: packer.lay_out()]
    packer.write(part, 7)
    return part


def test_pinning_twice_fails_and_leaves_cuda_usable(slot):
    assert as_tensor(slot).is_pinned()
    with pytest.raises(DisaggError, match="could not pin"):
        gpu.pin(as_tensor(slot).data_ptr(), len(slot))
    assert torch.ones(2, device="cuda").sum().item() == 2
    assert not gpu.context_is_broken()


@pytest.mark.parametrize("hashed", [False, True])
def test_staging_waits_for_a_stream_that_is_still_running(slot, hashed):
    def views(tensor):
        return {"x": tensor, "host": torch.ones(3), "t": tensor.t(), "pages": Pages(tensor, [5, 1], dim=1)}

    expected = torch.randn(2500, 2000)
    with torch.cuda.stream(torch.cuda.Stream()):
        ready = expected.cuda()
        tensor = torch.zeros_like(ready)
        keep_the_stream_busy()
        tensor.copy_(ready)
        packer = Packer(views(tensor))
        part = slot[: packer.lay_out()]
        checksums = shares.write(packer, part, 7, hashed=hashed)
        tensor.zero_()
    assert bytes(part) == pack(views(expected))
    assert checksums == (checksums_of(Span.of(part), sampled=False) if hashed else b"")


def test_the_slot_may_be_overwritten_after_close(slot):
    sent = torch.randn(2500, 2000)
    part = stage({"x": sent, "array": sent[0].numpy()}, slot)
    values = Values([bytearray(part)], device="cuda", pinned_parts=[part], rank=1, ranks=2)
    whole, half, array = values["x"] + 0, values.shard("x", 1), values["array"]
    values.close()
    as_tensor(part).zero_()
    assert whole.is_cuda and half.is_cuda
    assert_arrived([whole.cpu(), half.cpu(), array], [sent, sent[:, 1000:], sent[0].numpy()])


def test_pages_load_after_the_kernels_that_still_use_them(slot):
    part = stage({"kv": torch.ones(2, 1024)}, slot)
    values, cache = Values([part], device="cuda"), torch.zeros(4, 1024, device="cuda")
    keep_the_stream_busy()
    cache.fill_(5)
    values.load_pages("kv", cache, [3, 0])
    assert cache[:, 0].tolist() == [1, 5, 5, 1]
    values.close()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_pool_in_gpu_memory_holds_the_same_bytes(device):
    sent = {"x": torch.randn(5, 3), "host": torch.ones(3), "array": torch.ones(2).numpy(), "b": b"b" * 5000}
    packer = Packer({**sent, "x": sent["x"].cuda()})
    pool = torch.ones(packer.lay_out(), dtype=torch.uint8, device="cuda")
    packer.write(pool, 7)
    assert pool.cpu().numpy().tobytes() == pack(sent)
    values = Values([pool], device=device)
    got = dict(values)
    values.close()
    pool.zero_()
    assert got["x"].device.type == device
    assert_arrived({**got, "x": got["x"].cpu(), "host": got["host"].cpu()}, sent)


@pytest.mark.parametrize(
    ("source", "target"), [("cuda", "pinned"), ("cuda", "pageable"), ("cuda", "gpu"), ("cpu", "gpu")]
)
def test_every_dtype_and_layout_is_staged_as_on_the_host(slot, source, target):
    data = torch.from_numpy(noise(300 * 128)).view(300, 128)
    slots = {"pinned": slot, "pageable": memoryview(bytearray(slot)), "gpu": as_tensor(slot).cuda()}
    sources = layouts(data.to(source))
    wrong = []
    for name, views in layouts(data).items():
        for index, view in enumerate(views):
            keep_the_stream_busy(cycles=2_000_000)
            part = stage({"x": sources[name][index]}, slots[target])
            written = part.cpu().numpy() if target == "gpu" else part
            if bytes(written) != pack({"x": view}):
                wrong.append((name, index))
    assert wrong == []


def test_checksums_are_of_the_bytes_that_have_landed(slot):
    sent = torch.from_numpy(noise(41 * MIB + 3))
    packer = Packer({"head": noise(77), "x": late(sent.cuda()), "host": sent[: 5 * MIB]})
    part = slot[: packer.lay_out()]
    checksums = shares.write(packer, part, 7, hashed=True)
    assert bytes(part) == pack({"head": noise(77), "x": sent, "host": sent[: 5 * MIB]})
    assert checksums == checksums_of(Span.of(part), False)


@pytest.mark.parametrize("conjugate", [False, True])
@pytest.mark.parametrize("page_bytes", [4096, 17 * MIB])
@pytest.mark.parametrize(("pool", "cache_in"), [("pinned", "cuda"), ("cuda", "cuda"), ("cuda", "pinned")])
def test_pages_are_there_when_load_pages_returns(slot, pool, cache_in, page_bytes, conjugate):
    sent = torch.randn(2, page_bytes // 8, dtype=torch.complex64)
    part, cache = stage({"kv": sent}, slot), torch.zeros(3, page_bytes // 8, dtype=torch.complex64)
    cache = cache.cuda() if cache_in == "cuda" else cache.pin_memory()
    cache = cache.conj() if conjugate else cache
    values = Values([as_tensor(part).cuda() if pool == "cuda" else part], device="cuda")
    keep_the_stream_busy()
    values.load_pages("kv", cache, [2, 0])
    assert torch.equal(cache[[2, 0]].resolve_conj().cpu(), sent)
    values.close()


def test_a_pinned_tensor_is_staged_after_the_copy_that_fills_it(slot):
    for _ in range(2):  # the first allocation of pinned memory waits for the GPU
        sent = torch.randn(1000)
        assert bytes(stage({"x": late(sent.cuda()).to("cpu", non_blocking=True)}, slot)) == pack({"x": sent})


@pytest.mark.parametrize("pool", ["pinned", "pageable"])
@pytest.mark.parametrize("shape", [(7, 5, 3), (9, 5, 1000), (2, 3, 700_001)])
@pytest.mark.parametrize("dim", range(3))
def test_shards_fill_and_read_only_their_own_windows(slot, pool, shape, dim):
    sent = torch.randn(shape)
    pieces, slot = sent.tensor_split(2, dim), slot if pool == "pinned" else memoryview(bytearray(slot))
    packers = [
        Packer({"x": Shard(late(piece.cuda()), dim)}, shards_only=rank > 0)
        for rank, piece in enumerate(pieces)
    ]
    size, _ = (packer.lay_out([each.pieces for each in packers], rank) for rank, packer in enumerate(packers))
    for packer in reversed(packers):
        packer.write(slot[:size], 7)
    assert bytes(slot[:size]) == pack({"x": sent})
    for rank, piece in enumerate(pieces):
        values, cache = (
            Values([slot[:size]], device="cuda", rank=rank, ranks=2),
            torch.zeros_like(piece).cuda(),
        )
        values.load_pages("x", cache, range(len(cache))[::-1], shard_dim=dim)
        assert_arrived([values.shard("x", dim).cpu(), cache.flip(0).cpu()], [piece, piece])
        values.close()


def test_a_new_thread_s_window_never_passes_through_pageable_memory(slot):
    piece = torch.randn(64, 100, device="cuda")
    window = as_tensor(slot)[: 2 * piece.nbytes].view(torch.float32).view(64, 200)[:, 100:]
    keep_the_stream_busy(cycles=2_000_000_000)
    in_background(gpu.copy, window, piece).result()
    assert not torch.cuda.current_stream().query()  # a pageable copy would have waited
    torch.cuda.synchronize()
    assert torch.equal(window, piece.cpu())


def test_the_default_device_changes_nothing(slot):
    sent = torch.randn(4, 5)
    with torch.device("cuda"):
        part = stage({"x": sent.cuda(), "pages": Pages(sent.cuda(), torch.tensor([1, 0]))}, slot)
        values, cache = Values([part], device="cuda"), torch.zeros(2, 5)
        values.load_pages("pages", cache, torch.tensor([1, 0]))
        loaded = values["x"]
        values.close()
    assert_arrived([loaded.cpu(), cache.cpu()], [sent, sent[:2]])
