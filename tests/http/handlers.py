"""A diamond whose last role does what `params["do"]` says."""

import os
import time
from pathlib import Path

import numpy as np


def first(job):
    return {} if job.params.get("do") == "ignore" else dict(job.inputs)


def branch(job):
    time.sleep(job.params.get("branch_s", 0))
    return {}


def last(job):
    inputs = dict(job.sources["first"])
    return globals()[job.params.get("do", "echo")](job, inputs)


def echo(job, inputs):
    return inputs


def describe(job, inputs):
    return {"inputs": repr(inputs), "params": dict(job.params)}


def assorted(job, inputs):
    return {
        "text": "é",
        "count": 3,
        "mean": 0.5,
        "rows": [[1, 2], [3, 4]],
        "big_endian": np.arange(3, dtype=">i4"),
        "odd": np.array([np.nan, -np.inf]),
        "nested": {"raw": b"\xff"},
    }


def zeros(job, inputs):
    return {"zeros": np.zeros(job.params["shape"], np.float16)}


def ignore(job, inputs):
    return {}


def fail(job, inputs):
    raise ValueError('no good\nTraceback (most recent call last):\n  File "secret.py"')


def hold(job, inputs):
    job.emit("holding")
    while not job.cancelled and not Path(job.params.get("until", "/nonexistent")).exists():
        time.sleep(0.01)
    return {"released": True}


def wait_in_silence(job, inputs):
    while not job.cancelled and not Path(job.params["until"]).exists():
        time.sleep(0.01)
    return {"released": True}


def speak(job, inputs):
    for chunk in inputs["chunks"]:
        job.stream(chunk)
    return fail(job, inputs) if job.params.get("then_fail") else inputs.get("result", {})


def flood(job, inputs):
    while not job.cancelled:
        job.stream("x" * (1 << 20))
    return {}


def sample_and_crash(job, inputs):
    """Says something else on each attempt. The first ends its runner once the test says so."""
    is_first = not (signal := Path(job.params["until"])).exists()
    job.stream(os.urandom(8).hex())
    if is_first:
        while not signal.exists():
            time.sleep(0.01)
        os._exit(1)
    return {}
