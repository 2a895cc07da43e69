"""Checks for free descriptors first, since ZMQ and libuv abort the process on some failures to get one."""

import os

from disagg_transfer.errors import Unreachable

_STANDARD_STREAMS = 3


def require_descriptors(count: int) -> None:
    """Raises Unreachable unless `count` descriptors are free.

    A closed standard stream is left open on /dev/null. A socket in its place would get what the program
    prints, and libuv refuses to close one there.
    """
    spare: list[int] = []
    try:
        while len(spare) < count:
            descriptor = os.open(os.devnull, os.O_RDWR)
            if descriptor >= _STANDARD_STREAMS:
                spare.append(descriptor)
    except OSError as error:
        raise out_of_descriptors(error.strerror) from None
    finally:
        for descriptor in spare:
            os.closerange(descriptor, descriptor + 1)  # gevent's `os.close` may put it off


def out_of_descriptors(reason: str | None) -> Unreachable:
    return Unreachable(f"this process cannot open a connection: {reason}; close files, or raise `ulimit -n`")
