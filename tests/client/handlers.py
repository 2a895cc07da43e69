"""A handler that does what a request's params tell it to, role by role."""

import os
import time
from pathlib import Path

import numpy as np

from disagg_transfer import Route

HANDLER = "tests.client.handlers:Scripted"


class Scripted:
    """Returns its inputs, after the steps for its role: `params={"first": [("emit", 1), ("hold", path)]}`."""

    def __init__(self, role, flush_log=None):
        self.role, self.flush_log = role, flush_log

    def __call__(self, job):
        output = {key: value for source in job.sources.values() for key, value in source.items()}
        for step, *arguments in job.params.get(self.role, ()):
            output |= getattr(self, step)(job, *arguments) or {}
        return Route({"@client": output}) if job.params.get("ends_in") == self.role else output

    def flush(self):
        if self.flush_log:
            with open(self.flush_log, "a") as log:
                print(os.environ["DISAGG_NAME"], file=log)

    def emit(self, job, *values):
        for value in values:
            job.emit(value)

    def emit_bytes(self, job, size):
        job.emit(bytes(size))

    def hold(self, job, gate=None):
        """Until the file `gate` exists, or the job is cancelled."""
        while not job.cancelled and not (gate and Path(gate).exists()):
            time.sleep(0.005)

    def fail(self, job, message):
        raise KeyError(message)

    def crash(self, job, attempts):
        if job.attempt <= attempts:
            os._exit(1)

    def by_attempt(self, job, *steps_of_each):
        for step, *arguments in steps_of_each[job.attempt - 1]:
            getattr(self, step)(job, *arguments)

    def describe(self, job):
        return {self.role: {"request_id": job.request_id, "params": job.params}}

    def ones(self, job, size):
        return {"ones": np.ones(size, np.uint8)}
