"""Ends a runner's whole process group when its daemon dies, even by SIGKILL.

The parent-death signal reaches only the runner, and not what a handler has started. But when one end
of a pipe closes, the kernel sends the other end's owner a signal of our choice, and that owner may be
a process group. The daemon holds both ends and arms both, since either may be closed first.
"""

import fcntl
import os
import signal


class Lifeline:
    def __init__(self, process_group: int) -> None:
        self._ends = os.pipe()
        for end in self._ends:
            fcntl.fcntl(end, fcntl.F_SETOWN, -process_group)
            fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)

    def cut(self) -> None:
        for end in self._ends:
            os.close(end)
