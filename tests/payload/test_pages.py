"""Chosen pages leave one cache and enter another."""

import numpy as np
import pytest
import torch

from disagg_transfer.errors import PayloadError
from disagg_transfer.payload.markers import Pages
from disagg_transfer.payload.values import Values
from tests.payload.helpers import as_tensor, assert_arrived, pack, round_trip

CACHES = {
    "contiguous": lambda: torch.randn(6, 6, 6).bfloat16(),
    "fp8": lambda: torch.randn(6, 6, 6).to(torch.float8_e4m3fn),
    "strided": lambda: torch.randn(6, 6, 12)[..., ::2].transpose(0, 1),
    "large": lambda: torch.randn(6, 6, 60_000),
    "large and strided": lambda: torch.randn(6, 6, 60_000).transpose(0, 1),
    "conjugate": lambda: torch.randn(6, 6, 6, dtype=torch.complex64).conj(),
    "parameter": lambda: torch.nn.Parameter(torch.randn(6, 6, 6)),
}


@pytest.mark.parametrize("make", CACHES.values(), ids=CACHES)
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_pages_arrive_as_index_select_gives_them(make, dim):
    cache = make()
    for pages in ([5, 0, 2, 2], []):
        expected = cache.index_select(dim, torch.tensor(pages, dtype=torch.int64))
        assert_arrived(round_trip(Pages(cache, pages, dim=dim)), expected)


@pytest.mark.parametrize(
    "pages", [range(1, 3), (1, 2), np.array([1, 2], np.uint8), torch.tensor([1, 2]).int()]
)
def test_pages_are_any_sequence_of_integers(pages):
    cache = np.arange(12).reshape(4, 3)
    assert_arrived(round_trip(Pages(cache, pages)), cache[1:3])


@pytest.mark.parametrize("make", CACHES.values(), ids=CACHES)
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("wrap", [memoryview, as_tensor])
def test_loading_changes_the_chosen_pages_and_no_others(make, dim, wrap):
    sent, cache = make().narrow(dim, 0, 3), make()
    expected = cache.detach().clone()
    for index, page in enumerate([4, 0, 3]):
        expected.select(dim, page).copy_(sent.detach().select(dim, index))
    Values([wrap(pack({"kv": sent}))]).load_pages("kv", cache, [4, 0, 3], dim=dim)
    assert_arrived(expected.contiguous(), cache)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("dtype", [">f4", "<M8[ns]", "?"])
def test_large_pages_of_any_dtype_load_into_an_array(dim, dtype):
    sent = np.random.default_rng(0).integers(0, 2, (3, 3, 5000)).astype(dtype)
    cache = np.zeros((5, 3, 5000) if dim == 0 else (3, 5, 5000), dtype)
    Values([pack({"kv": sent})]).load_pages("kv", cache, [4, 0, 2], dim=dim)
    assert_arrived(cache.take([4, 0, 2], dim), sent)
    assert not any(cache.take([1, 3], dim).tobytes())


def test_layers_are_matched_by_structure_and_cut_by_rank():
    keys, values = torch.randn(2, 5), np.random.default_rng(0).random((2, 5))
    inputs = Values([pack({"kv": [(keys, values), None, {"k": keys}]})], rank=1, ranks=2)
    cache = ([torch.zeros(4, 2), np.zeros((4, 2))], None, {"k": torch.zeros(4, 2)})
    inputs.load_pages("kv", cache, [3, 1], shard_dim=1)
    assert_arrived([cache[0][0][[3, 1]], cache[0][1][[3, 1]]], [keys[:, 3:], values[:, 3:]])
    inputs.load_pages("kv", cache, [0, 2], shard_dim=1, start=1, length=2)
    assert_arrived(cache[2]["k"][[0, 2, 3, 1]], torch.cat([keys[:, 1:3], keys[:, 3:]]))


@pytest.mark.parametrize(
    ("rest", "pages", "message"),
    [
        ([], [0, 1], "structure"),
        ([torch.zeros(4, 3).half()], [0, 1], "float16"),
        ([torch.zeros(4, 2)], [0, 1], r"\[1\]: the input is \(2, 3\)"),
        ([np.zeros((4, 3), "f4")], [0, 1], "must be a torch tensor"),
        ([torch.zeros(2, 3)], [0, 3], "page 3 is outside"),
        ([torch.zeros(4, 3)], [1, 1], "twice"),
        ([torch.zeros(4, 3)], [1], "the pages are"),
    ],
)
def test_a_cache_that_does_not_fit_is_left_untouched(rest, pages, message):
    first = torch.zeros(4, 3)
    with pytest.raises(PayloadError, match=rf"^inputs\['kv'\].*{message}"):
        Values([pack({"kv": [torch.ones(2, 3)] * 2})]).load_pages("kv", [first, *rest], pages)
    assert not first.any()


def layer():
    return torch.zeros(4, 3)


@pytest.mark.parametrize(
    ("sent", "rest"),
    [
        (None, layer()),
        (None, [None]),
        ([], None),
        ({"k": None}, {"k": layer()}),
        ({"k": None}, {"v": None}),
        (torch.ones(2, 3), None),
        (1, layer()),
    ],
)
def test_none_pairs_only_with_none(sent, rest):
    first = layer()
    with pytest.raises(PayloadError, match=r"^inputs\['kv'\]\[1\]"):
        Values([pack({"kv": [torch.ones(2, 3), sent]})]).load_pages("kv", [first, rest], [0, 1])
    assert not first.any()


def freed():
    tensor = layer()
    tensor.untyped_storage().resize_(0)
    return tensor


UNWRITABLE = {
    "read-only": lambda first: np.frombuffer(bytes(48), "f4").reshape(4, 3),
    "expanded pages": lambda first: torch.zeros(3).expand(4, 3),
    "expanded items": lambda first: torch.zeros(4, 1).expand(4, 3),
    "overlapping pages": lambda first: torch.zeros(6).unfold(0, 3, 1),
    "the first layer": lambda first: first,
    "the first layer as an array": lambda first: first.numpy(),
    "the first layer shifted": lambda first: first[1:],
    "the first layer transposed": lambda first: first.view(3, 4).t(),
    "meta": lambda first: first.to("meta"),
    "sparse": lambda first: first.to_sparse(),
    "freed": lambda first: freed(),
}


@pytest.mark.parametrize("make", UNWRITABLE.values(), ids=UNWRITABLE)
def test_a_cache_that_cannot_hold_the_pages_is_left_untouched(make):
    first, other = layer(), torch.full((2, 3), 2.0)
    second = make(first)
    inputs = Values([pack({"kv": [torch.ones(2, 3), other if torch.is_tensor(second) else other.numpy()]})])
    with pytest.raises(PayloadError, match=r"^inputs\['kv'\]\[1\]"):
        inputs.load_pages("kv", [first, second], [0, 1])
    assert not first.any()


NEIGHBOURS = {
    "one after another": lambda: torch.zeros(3, 4, 3).unbind(0),
    "within each page": lambda: torch.zeros(4, 3, 3).unbind(1),
    "within each item": lambda: torch.zeros(4, 3, 3).unbind(2),
    "unevenly": lambda: [whole[:, index] for whole in [torch.zeros(4, 4, 3)] for index in (3, 0, 1)],
    "offset in one pool": lambda: [whole[start:] for whole in [torch.zeros(12, 3)] for start in (0, 4, 8)],
}


@pytest.mark.parametrize("make", NEIGHBOURS.values(), ids=NEIGHBOURS)
def test_layers_may_be_views_of_one_tensor(make):
    sent, cache = list(torch.randn(3, 2, 3)), make()
    Values([pack({"kv": sent})]).load_pages("kv", cache, [3, 1])
    assert_arrived([each[[3, 1]] for each in cache], sent)


def test_layers_that_share_a_cache_may_bring_the_same_pages():
    sent, shared = torch.randn(2, 3), layer()
    Values([pack({"kv": [sent, sent]})]).load_pages("kv", [shared, shared], [3, 1])
    assert_arrived(shared[[3, 1]], sent)


@pytest.mark.parametrize("wrap", [memoryview, as_tensor])
def test_a_cache_from_inference_mode_is_written_outside_it(wrap):
    with torch.inference_mode():
        cache = torch.zeros(4, 3, dtype=torch.complex64).conj()
    sent = torch.randn(2, 3, dtype=torch.complex64)
    Values([wrap(pack({"kv": sent}))]).load_pages("kv", cache, [3, 1])
    assert_arrived(cache[[3, 1]].resolve_conj(), sent)
