"""One controller or daemon that a launcher has started."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from typing import IO

from disagg_transfer import libc

_MESSAGE_BYTES = 4096
# One value of these cannot suit several processes.
_PER_PROCESS = ("DISAGG_METRICS", "DISAGG_CONTROL_PORT", "DISAGG_GPUS")


class Child:
    """It reports its progress as it would to systemd, and stops when the thread that started it ends."""

    def __init__(self, name: str, arguments: Sequence[str], log: IO[bytes] | None) -> None:
        self.name = name
        self.ticking = self.ready = self.stopping = False
        self._notifications = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._notifications.bind("")  # the kernel picks an abstract name, which leaves no file behind
        self._error_fd = libc.memory_file("error")
        environment = {key: value for key, value in os.environ.items() if key not in _PER_PROCESS}
        command = [sys.executable, "-P", "-m", "disagg_transfer", *arguments]
        self._process = subprocess.Popen(
            [*command, f"--parent={os.getpid()}", f"--error-fd={self._error_fd}"],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env={**environment, "NOTIFY_SOCKET": "@" + self._notifications.getsockname()[1:].decode()},
            pass_fds=[self._error_fd],
            start_new_session=True,  # so that the launcher alone hears Ctrl-C, and stops things in order
        )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    @property
    def failed(self) -> bool:
        return bool(self._process.poll())

    @property
    def exit_reason(self) -> str:
        if error := os.pread(self._error_fd, os.fstat(self._error_fd).st_size, 0):
            return error.decode(errors="replace")
        status = self._process.returncode
        if status < 0:
            return f"it was killed by signal {-status} ({signal.strsignal(-status)})"
        return f"it exited with status {status}"

    def read_notifications(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while message := self._notifications.recv(_MESSAGE_BYTES):
                self.ticking |= b"WATCHDOG=1" in message
                self.stopping |= b"STOPPING=1" in message
                self.ready |= b"READY=1" in message

    def signal(self, number: int) -> None:
        self._process.send_signal(number)

    def reap(self, patience_s: float) -> None:
        try:
            self._process.wait(patience_s)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._notifications.close()
        os.close(self._error_fd)
