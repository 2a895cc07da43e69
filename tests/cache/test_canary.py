"""CacheCanary with no service."""

import logging
import tracemalloc

import numpy as np
import pytest
import torch

from disagg_transfer import CacheCanary, DisaggError
from disagg_transfer.cache import canary as module

T = 4
TOKENS = list(range(100, 140))


def noise(*shape, dtype=torch.float32):
    size = torch.empty(shape, dtype=dtype).nbytes
    return torch.randint(2 if dtype is torch.bool else 256, [size], dtype=torch.uint8).view(dtype).view(shape)


def watched(pages=16, **options):
    cache = [noise(pages, T, 2, 8) for _ in range(3)]
    return cache, CacheCanary(cache, page_tokens=T, **options)


def found(canary, *fields):
    return [tuple(each[field] for field in fields or ("kind", "page")) for each in canary.violations]


def steps(canary, count):
    return [job for _ in range(count) for job in canary.step()]


def flip(array, index, bit=0):
    if isinstance(array, torch.Tensor):
        array[index].reshape(1).view(torch.uint8)[bit // 8 % array.itemsize] ^= 1 << bit % 8
    else:
        array[index] = np.frombuffer(
            bytes([array[index].tobytes()[0] ^ 1]) + array[index].tobytes()[1:], array.dtype
        )[0]


LAYOUTS = {
    "pages, tokens, heads": lambda: (noise(6, T, 2, 8), 0, 1),
    "heads first": lambda: (noise(6, 2, T, 8, dtype=torch.bfloat16), 0, 2),
    "keys and values stacked": lambda: (noise(2, 6, T, 3, dtype=torch.float16), 1, 2),
    "tokens last": lambda: (noise(6, 2, 3, T, dtype=torch.float8_e4m3fn), 0, 3),
    "pages last": lambda: (noise(T, 3, 6, dtype=torch.int16), -1, 0),
    "a strided view": lambda: (noise(12, 5, 9, dtype=torch.uint8)[::2, 1:, 1::3], 0, 1),
    "transposed": lambda: (noise(3, T, 6, dtype=torch.complex128).permute(2, 1, 0), 0, 1),
    "fp4": lambda: (noise(6, T, 5, dtype=torch.float4_e2m1fn_x2), 0, 1),
    "numpy, reversed": lambda: (np.arange(6 * T * 3, dtype="i2").reshape(6, T, 3)[::-1, :, ::-1], 0, 1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_number_of_a_sealed_token_is_guarded_and_no_other(layout):
    cache, dim, token_dim = LAYOUTS[layout]()
    pages, sealed = [4, 1], {(4, 0), (4, 1), (4, 2), (4, 3), (1, 0), (1, 1)}
    canary = CacheCanary(cache, dim=dim, page_tokens=T, budget=None)
    for count, index in enumerate(np.ndindex(*cache.shape)):
        canary.seal(pages, TOKENS[:6])
        flip(cache, index, count)
        canary.check(pages, TOKENS[:6], "job")
        place = index[dim], index[token_dim]
        assert canary.step() == (["job"] if place in sealed else [])
        assert place not in sealed or found(canary, "page", "offset")[-1] == place
        canary.forget(pages)


def test_a_violation_names_request_layer_and_page_and_fails_only_that_page_s_users(lag):
    cache = {"full": [noise(8, T, 8), None, noise(8, T, 8)], "scales": noise(8, T, dtype=torch.float16)}
    canary = CacheCanary(cache, page_tokens=T)
    tables = {"a": ([0, 1], TOKENS[:8]), "b": ([0, 2], [*TOKENS[:4], 7]), "c": ([3], [1, 2])}
    for table in tables.values():
        canary.seal(*table)
    flip(cache["full"][2], (0, 3, 5))
    flip(cache["scales"], (7, 0))
    for job, table in tables.items():
        assert canary.check(*table, job)
    assert steps(canary, 1 + lag) == ["a", "b"]
    assert found(canary, "kind", "request_id", "layer", "page", "offset") == [
        ("page_bytes", "a", "cache['full'][2]", 0, 3)
    ]
    assert canary.violations[0]["expected"] != canary.violations[0]["found"]

    assert canary.damaged_pages == {0, 1, 2}  # with what was computed from it
    assert not canary.check([0], TOKENS[:4], "later")
    assert (canary.step(), len(canary.violations)) == (["later"], 1)
    canary.forget([0, 1, 2])
    canary.seal([0], TOKENS[:4])
    assert canary.check([0], TOKENS[:4]) and not canary.damaged_pages


def test_signs_that_change_in_pairs_do_not_cancel():
    cache = torch.randn(2, T, 4, dtype=torch.float64)
    canary = CacheCanary(cache, page_tokens=T, token_dim=1)
    canary.seal([1], TOKENS[:T])
    cache.neg_()
    canary.step()
    assert found(canary) == [("page_bytes", 1)]


def test_a_wrong_table_is_found_whatever_the_budget_and_spoils_no_other():
    _, canary = watched(budget=0)
    canary.seal([0, 1, 2], TOKENS[:10])
    canary.seal([0, 1, 3], [*TOKENS[:8], 1])
    assert not canary.check([1, 0, 2], TOKENS[:10], "swapped")
    canary.seal([1, 0, 2], TOKENS[:11])  # its loop went on regardless
    assert canary.check([0, 1, 3], [*TOKENS[:8], 1], "innocent")
    assert not canary.check([0, 1, 3], [5, *TOKENS[1:8], 1], "another prompt")
    assert not canary.check([0, 1, 3], [*TOKENS[:8], 1, 2], "too long")
    canary.forget([2])
    assert not canary.check([0, 1, 2], TOKENS[:10], "freed")
    assert canary.step() == ["swapped", "another prompt", "too long", "freed"]
    assert found(canary) == [("page_table", page) for page in (1, 0, 3, 2)]


def test_a_page_taken_by_another_request_in_the_same_pass_fails_its_reader_at_once():
    _, canary = watched(budget=0)
    canary.seal([0, 1], TOKENS[:6])
    assert canary.check([0, 1], TOKENS[:6], "reader")
    canary.seal([0], [1, 2])
    assert canary.step() == ["reader"]


def test_a_shared_page_that_is_reused_between_two_checks_fails_both():
    _, canary = watched(budget=0)
    canary.seal([0, 1], TOKENS[:5])
    canary.seal([0, 2], TOKENS[:5])
    assert canary.check([0, 1], TOKENS[:5], "early")
    canary.forget([0])
    canary.seal([0], [1, 2])
    assert not canary.check([0, 2], TOKENS[:5], "late")
    canary.seal([0, 1], TOKENS[:6])
    assert canary.step() == ["early", "late"]


def test_sealing_a_new_token_does_not_bless_damage_to_the_rest_of_its_page():
    cache, canary = watched()
    canary.seal([5], TOKENS[:2])
    flip(cache[0], (5, 1, 0, 0))
    canary.seal([5], TOKENS[:3])
    assert canary.statistics["sealed_tokens"] == 3
    canary.step()
    assert found(canary, "page", "offset") == [(5, 1)]


def test_a_late_result_is_not_held_against_a_page_s_next_user(lag):
    cache, canary = watched()
    canary.seal([0], TOKENS[:4])
    flip(cache[0], (0, 0, 0, 0))
    canary.check([0], TOKENS[:4], "first")
    canary.forget([0])
    canary.seal([0], [1])
    failed = canary.step()
    assert canary.check([0], [1], "next")
    assert failed + steps(canary, 2) == ["first"]


@pytest.mark.parametrize("in_use", [True, False])
def test_the_budget_rotates_through_the_pages_within_the_stated_steps(in_use):
    page_bytes = 3 * T * 2 * 8 * 4
    for page in range(10):
        cache, canary = watched(budget=2 * page_bytes)
        canary.seal(range(10), TOKENS)
        flip(cache[1], (page, 0, 0, 0))
        for _ in range(5):
            before = canary.statistics["verified_bytes"]
            if in_use:
                canary.check(range(10), TOKENS)
            canary.step()
            assert canary.statistics["verified_bytes"] - before <= 4 * page_bytes
        assert found(canary) == [("page_bytes", page)]


def test_one_check_can_read_everything():
    cache, canary = watched(budget=0)
    canary.seal(range(10), TOKENS)
    flip(cache[1], (9, 0, 0, 0))
    canary.check(range(10), TOKENS, "job", budget=None)
    assert canary.step() == ["job"]


def test_a_step_allocates_nothing_that_grows_with_the_cache():
    def peak(pages):
        canary = CacheCanary(torch.zeros(pages, T, 8), page_tokens=T, budget=1024)
        canary.seal(range(pages), range(pages * T))
        canary.step()
        tracemalloc.start()
        for _ in range(8):
            canary.check([0, 1], range(8))
            canary.step()
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(50_000) < 2 * peak(50)


def test_a_ring_of_pages_holds_a_sliding_window():
    cache, canary = watched(budget=None)
    ring, window = [3, 1], 7

    def table(length):
        start = max(length - window, 0)
        return [ring[index % 2] for index in range(start // T, -(-length // T))], TOKENS[:length], start

    for length in range(30):
        pages, tokens, start = table(length)
        assert canary.check(pages, tokens, start=start)
        cache[0][ring[length // T % 2], length % T] = length
        pages, tokens, start = table(length + 1)
        canary.seal(pages, tokens, start=start)
        canary.step()
    assert not canary.violations
    flip(cache[0], (ring[start // T % 2], start % T, 0, 0))
    canary.step()
    assert found(canary) == [("page_bytes", ring[start // T % 2])]


@pytest.mark.parametrize(("mode", "count"), [("log", 1), ("OFF", 0)])
def test_other_modes_fail_nothing(mode, count):
    cache, canary = watched(mode=mode)
    canary.seal([0], TOKENS[:4])
    flip(cache[0], (0, 0, 0, 0))
    for _ in range(3):
        assert canary.check([0], TOKENS[:4], "job") and not canary.step()
    assert (len(canary.violations), canary.damaged_pages) == (count, set())


def test_it_logs_its_totals(monkeypatch, caplog):
    monkeypatch.setattr(module, "_SUMMARY_EVERY_S", 0)
    _, canary = watched()
    canary.seal([0], TOKENS[:3])
    with caplog.at_level(logging.INFO):
        canary.step()
    assert (
        "1 steps, 0 checks, 3 sealed_tokens, 576 verified_bytes, 0 violations, 1 sealed_pages" in caplog.text
    )


def test_a_cache_whose_memory_was_released_is_not_read():
    cache, canary = watched()
    cache[1].untyped_storage().resize_(0)
    with pytest.raises(DisaggError, match="freed or moved"):
        canary.seal([0], [1])


@pytest.mark.parametrize(
    ("cache", "options", "words"),
    [
        ([], {}, "cache holds no tensor"),
        ([torch.zeros(3, T), "text"], {}, r"cache\[1\]: must be a tensor"),
        ([torch.zeros(3, T), torch.zeros(2, T)], {}, r"cache\[1\] has 2 pages"),
        (torch.zeros(3, T, device="meta"), {}, "has no data"),
        (torch.zeros(3, T), {"dim": 2}, "dim 2 is outside"),
        (torch.zeros(3, 5), {}, "page_tokens is 4"),
        (torch.zeros(3, T), {"page_tokens": 0}, "page_tokens must"),
        (torch.zeros(3, T, T), {}, "pass token_dim"),
        (torch.zeros(T, T), {"token_dim": 0}, "token_dim=0"),
        (torch.zeros(3, T), {"budget": "1MiB"}, "budget must"),
        (torch.zeros(3, T), {"mode": "warn"}, "mode='warn'"),
    ],
)
def test_a_wrong_argument_is_named(cache, options, words):
    with pytest.raises(ValueError, match=words):
        CacheCanary(cache, **{"page_tokens": T} | options)


@pytest.mark.parametrize(
    ("pages", "tokens", "start", "words"),
    [
        ([16], [1], 0, "pages names page 16"),
        ([-1], [1], 0, "pages names page -1"),
        ([0], range(5), 0, "pages lists 1, and tokens 0 to 5 need 2"),
        ([[0]], [1], 0, "pages must be a flat"),
        ([0], "text", 0, "tokens must be a flat"),
        ([0], [1.5], 0, "tokens must be a flat"),
        ([0], torch.zeros(1, device="meta"), 0, "tokens is on meta"),
        ([0], [1], 2, "start must"),
    ],
)
def test_a_wrong_table_argument_is_named(pages, tokens, start, words):
    _, canary = watched()
    for call in (canary.seal, canary.check):
        with pytest.raises(ValueError, match=words):
            call(pages, tokens, start=start)


def test_one_page_cannot_be_sealed_with_two_parts_of_a_sequence():
    _, canary = watched()
    canary.seal([0, 0], TOKENS[:8])
    assert not canary.check([0, 0], TOKENS[:8])


@pytest.mark.gpu
def test_on_a_gpu_it_finds_damage_with_no_wait_for_the_device():
    cache = [noise(64, T, 2, 8, dtype=torch.float8_e4m3fn).cuda() for _ in range(3)]
    canary = CacheCanary(cache, page_tokens=T, budget=None)
    # CUDA waits for the device when it first loads a kernel or pins memory, so rehearse on other pages.
    canary.seal([9, 10], TOKENS[:6])
    cache[1].view(torch.uint8)[10, 1, 0].bitwise_xor_(0)
    assert canary.check([9, 10], TOKENS[:6], "rehearsal")
    assert steps(canary, 2) == []
    torch.cuda.synchronize()
    torch.cuda._sleep(2_000_000_000)
    busy = torch.cuda.current_stream().record_event()
    torch.cuda.set_sync_debug_mode("error")
    try:
        canary.seal([3, 4], TOKENS[:6])
        cache[1].view(torch.uint8)[4, 1, 0].bitwise_xor_(1)
        assert canary.check([3, 4], TOKENS[:6], "job")
        assert canary.step() == []
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not busy.query()
    assert canary.step() == ["job"]
    assert found(canary, "layer", "page", "offset") == [("cache[1]", 4, 1)]
