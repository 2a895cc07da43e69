"""Programs that the manual allows, and that wait for each other."""

import itertools
import os

from disagg_transfer import AsyncClient, Client, Route

CHUNK = bytes(100_000)


def choose(job):
    return Route({job.params["role"]: {}})


def write_in_step(jobs):
    for step in range(max(job.params["chunks"] for job in jobs)):
        for job in jobs:
            if step < job.params["chunks"]:
                job.stream({"data": CHUNK})
    return {job: {} for job in jobs}


def read_in_step(jobs):
    counts = dict.fromkeys(jobs, 0)
    for chunks in itertools.zip_longest(*(job.chunks() for job in jobs)):
        for job, chunk in zip(jobs, chunks, strict=True):
            counts[job] += chunk is not None
    return {job: {"chunks": count, "batch": len(jobs)} for job, count in counts.items()}


def stream_megabytes(job):
    for _ in range(job.params["events"]):
        yield bytes(1_000_000)
    return {"events": job.params["events"]}


def stream_noise(job):
    for _ in range(job.params["events"]):
        yield os.urandom(4800)


def call_itself(job):
    if not job.params.get("address"):
        return {"inner": True}
    with Client(job.params["address"]) as client:
        return client.run({}, params={"role": "plain"})


async def await_itself(job):
    if not job.params.get("address"):
        return {"inner": True}
    async with AsyncClient(job.params["address"]) as client:
        return await client.run({}, params={"role": job.params["role"]}, request_id=job.params["inner"])


def last(job):
    return dict(job.inputs)
