"""The soak's diamond: a feeds b and c, which join in d. Each role checks every byte that it is given.

Each run of a draws a new number, on which all later bytes depend, so two runs cannot mix unseen. If d is
set to stream from c, the parameter "chunks" says how many c writes.
"""

import random
import time
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from disagg_transfer import Job, Route, Spread

AFTER = {"a": ["@client"], "b": ["a"], "c": ["a"], "d": ["b", "c"]}
SHAPES = ("shared", "routed", "spread", "skipped", "early")
PARTS = 3
WRONG = "wrong bytes"


def _words(request_id: str, run: int, name: str, size: int) -> Any:
    start = zlib.crc32(f"{request_id} {run} {name}".encode()) << 16
    return np.arange(start, start + size // 8, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)


def is_right(request_id: str, params: Mapping[str, Any], payload: Mapping[str, Any], name: str) -> bool:
    return np.array_equal(payload["data"], _words(request_id, payload["run"], name, _size(params, name)))


def _size(params: Mapping[str, Any], name: str) -> int:
    return int(params["sizes"][name[0]]) // (PARTS if name[-1].isdigit() else 1)


def _chunk_name(number: int) -> str:
    """Its first letter picks a size, so small and large ones mix."""
    return f"{'abcd'[number % 4]}: chunk {number} of c"


def _made(job: Job, run: int, name: str) -> dict[str, Any]:
    time.sleep(job.params["sleep_s"][name[0]])
    data = _words(job.request_id, run, name, _size(job.params, name))
    if job.params["use_empty"]:
        data, words = job.empty(data.shape, data.dtype), data
        data[:] = words
    return {"run": run, "data": data}


def _read(job: Job, payload: Mapping[str, Any], name: str) -> int:
    if not is_right(job.request_id, job.params, payload, name):
        raise AssertionError(f"{WRONG} in {name}")
    if job.params["scribble"]:
        payload["data"][:] = 0xAA
    return int(payload["run"])


def a(job: Job) -> Any:
    run, shape = random.getrandbits(60), job.params["shape"]
    if shape in ("shared", "early"):
        return _made(job, run, "a")
    parts = [_made(job, run, f"a{part}") for part in range(PARTS * (shape == "spread"))]
    return Route(
        {"b": _made(job, run, "a to b") if shape == "routed" else Spread(parts), "c": _made(job, run, "a")}
    )


def b(job: Job) -> Any:
    part = "" if job.part is None else job.part
    run = _read(job, job.inputs, "a to b" if job.params["shape"] == "routed" else f"a{part}")
    return _made(job, run, f"b{part}")


def c(job: Job) -> Any:
    run = _read(job, job.inputs, "a")
    for number in range(job.params["chunks"]):
        job.stream(_made(job, run, _chunk_name(number)))
    return (
        Route({"@client": _made(job, run, "d")}) if job.params["shape"] == "early" else _made(job, run, "c")
    )


def d(job: Job) -> Any:
    runs, shape, count = set(), job.params["shape"], job.params["chunks"]
    if count:
        for number, chunk in zip(range(count), job.chunks(), strict=True):
            runs.add(_read(job, chunk, _chunk_name(number)))
    runs.add(_read(job, job.sources["c"], "c"))
    if shape == "spread":
        runs |= {_read(job, job.sources["b"][part], f"b{part}") for part in range(PARTS)}
    elif shape != "skipped":
        runs.add(_read(job, job.sources["b"], "b"))
    if len(runs) > 1:
        raise AssertionError(f"{WRONG}: two runs of a")
    return _made(job, runs.pop(), "d")
