"""Copied beside a pipeline's file, with its version edited."""

import os
import time
from pathlib import Path

VERSION = "v1"


def stuck_in_here(gate):
    while not Path(gate).exists():
        time.sleep(0.01)


class Model:
    def __init__(self, factor=1):
        self.factor = factor
        if VERSION == "broken" or Path(__file__).with_name("lost-checkpoint").exists():
            raise ValueError("no such checkpoint")
        if VERSION == "hanging":
            stuck_in_here("/nonexistent")

    def __call__(self, job):
        if gate := job.params.get("gate"):
            stuck_in_here(gate)
        if job.params.get("fail"):
            raise KeyError("no such voice")
        return {**job.inputs, "version": VERSION, "factor": self.factor}

    def close(self):
        Path(__file__).with_name(f"closed-{os.getpid()}").touch()
