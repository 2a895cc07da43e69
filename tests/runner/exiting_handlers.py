"""A handler that leaves in every way that Python has."""

import asyncio
import os
import sys

ERRORS = {
    "CancelledError": asyncio.CancelledError,
    "SystemExit": SystemExit,
    "KeyboardInterrupt": KeyboardInterrupt,
    "GeneratorExit": GeneratorExit,
    "ValueError": ValueError,
}


class BrokenStream:
    def write(self, text):
        raise RuntimeError("this stream is broken")

    flush = write


def close_streams():
    sys.stdout.close()
    sys.stderr.close()


def close_descriptors():
    os.close(1)
    os.close(2)


def redirect_to_a_file_and_close_it():
    with open(os.devnull, "w") as sys.stderr:
        sys.stdout = sys.stderr


DAMAGE = {
    "closed streams": close_streams,
    "closed descriptors": close_descriptors,
    "closed replacements": redirect_to_a_file_and_close_it,
    "no streams": lambda: vars(sys).update(stdout=None, stderr=None),
    "broken streams": lambda: vars(sys).update(stdout=BrokenStream(), stderr=BrokenStream()),
    "redirected descriptor": lambda: os.dup2(os.open(os.devnull, os.O_RDONLY), 2),
}
CHILD_ENDINGS = {
    "exit 0": lambda: sys.exit(0),
    "exit": sys.exit,
    "exit 7": lambda: sys.exit(7),
    "exit with words": lambda: sys.exit("the child's words"),
    "return": lambda: None,
    "raise": lambda: 1 / 0,
}


def status_of_child(ending):
    """None in a child that returns."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return CHILD_ENDINGS[ending]()


class Exiting:
    def __init__(self, error=None, damage=None):
        self._at_flush, self._status = {}, status_of_child("exit 7")
        self._obey(error, damage)

    def __call__(self, job):
        self._at_flush = job.params.get("at_flush", {})
        self._obey(**job.params.get("now", {}))
        return {"pid": os.getpid(), "status": self._status}

    def flush(self):
        self._obey(**self._at_flush)

    def _obey(self, error=None, damage=None, child=None, words=None):
        if words:
            print(words, "on stdout")
            print(words, "on stderr", file=sys.stderr)
        if damage:
            DAMAGE[damage]()
        if child:
            self._status = status_of_child(child)
        if error:
            raise ERRORS[error](f"the reason, after {damage}")
