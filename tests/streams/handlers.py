"""Roles that stream. Each run of a writer has bytes of its own, so a reader can tell if two are mixed."""

import os
import random
import signal
import time
from pathlib import Path

import numpy as np

from disagg_transfer import PayloadError, RequestCancelled

CHUNKS, BEFORE_THE_GATE = 8, 3


def data_of(run, number, sizes):
    return np.frombuffer(np.random.default_rng([run, number]).bytes(sizes[number % len(sizes)]), np.uint8)


def note(job, line):
    with Path(job.params["folder"], f"{job.request_id}.log").open("a") as log:
        log.write(f"{line}\n")


def notes(folder, request_id):
    log = Path(folder, f"{request_id}.log")
    return log.read_text().splitlines() if log.exists() else []


def write(job):
    """It stops at a gate, for as long as that file is there."""
    run = random.getrandbits(32)
    for number in range(CHUNKS):
        while number == BEFORE_THE_GATE and Path(job.params["folder"], "gate").exists() and not job.cancelled:
            time.sleep(0.01)
        yield {"run": run, "number": number, "data": data_of(run, number, job.params["sizes"])}
    return {"run": run}


def checked(job):
    runs, count = set(), 0
    try:
        for count, chunk in enumerate(job.chunks(), 1):
            assert chunk["number"] == count - 1
            assert np.array_equal(chunk["data"], data_of(chunk["run"], count - 1, job.params["sizes"]))
            runs.add(chunk["run"])
            yield chunk
    except RequestCancelled:
        note(job, "cut")
        raise
    note(job, f"whole after {count}")
    assert runs == {output["run"] for name, output in job.sources.items() if name != "@client"}


def relay(job):
    yield from checked(job)
    return job.sources["a"]


def read(job):
    for chunk in checked(job):
        note(job, f"read {chunk['number']}")
        yield chunk["number"]
    return {"chunks": CHUNKS}


def sample(job):
    """A decoder whose tokens differ from run to run. Its first run dies in the middle."""
    tokens = job.resume()
    while len(tokens) < 10:
        tokens.append(random.getrandbits(60))
        yield tokens[-1]
        if len(tokens) == 4 and job.attempt == 1:
            os.kill(os.getpid(), signal.SIGKILL)
    return {"tokens": tokens}


def generate(job):
    match job.params["how"]:
        case "nothing":
            yield "token"
        case "bad chunk":
            yield "token"
            yield object()
        case "caught":
            try:
                yield object()
            except PayloadError:
                yield "caught"
        case "endless":
            try:
                while True:
                    yield "token"
                    time.sleep(0.01)
            finally:
                note(job, "closed")
        case "sample":
            return (yield from sample(job))
