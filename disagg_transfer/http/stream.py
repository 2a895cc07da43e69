"""Server-sent events. They are read as they come and kept here, so that no worker waits for a slow caller."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable
from typing import Any

from starlette.types import Send

from disagg_transfer.config.values import format_size
from disagg_transfer.errors import Overloaded
from disagg_transfer.http import documents
from disagg_transfer.http.body import Share
from disagg_transfer.http.errors import HttpError
from disagg_transfer.limits import BACKLOG_BYTES

Events = AsyncGenerator[dict[str, Any] | str, None]
Describer = Callable[[Exception], tuple[int, dict[str, Any]]]

_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds events back
]


class EventStream:
    def __init__(self, events: Events, describe: Describer, share: Share) -> None:
        self._events, self._describe, self._share = events, describe, share
        self._unsent = bytearray()
        self._changed = asyncio.Event()

    async def send_to(self, send: Send, headers: list[tuple[bytes, bytes]]) -> bool:
        """Whether it ended well. An error before the first event is raised, to get its own status."""
        reader = asyncio.create_task(self._read())
        reader.add_done_callback(lambda _: self._changed.set())
        try:
            await self._changed.wait()
            if not self._unsent:
                await reader
            await send({"type": "http.response.start", "status": 200, "headers": _HEADERS + headers})
            while self._unsent or not reader.done():
                self._changed.clear()
                if data := bytes(self._unsent):
                    self._unsent.clear()
                    await send({"type": "http.response.body", "body": data, "more_body": True})
                    self._share.give_back(len(data))
                else:
                    await self._changed.wait()
            error = reader.exception()
            last = _framed(self._describe(error)[1]) if isinstance(error, Exception) else b""
            await send({"type": "http.response.body", "body": last})
            return error is None
        finally:
            if not reader.cancel() and not reader.cancelled():
                reader.exception()  # or asyncio logs the error of a caller that hung up

    async def _read(self) -> None:
        async with contextlib.aclosing(self._events):
            async for document in self._events:
                self._add(document)

    def _add(self, document: dict[str, Any] | str) -> None:
        if len(self._unsent) > BACKLOG_BYTES:
            raise Overloaded(f"the caller fell more than {format_size(BACKLOG_BYTES)} behind in reading")
        data = _framed(document)
        self._share.take(len(data))
        self._unsent += data
        self._changed.set()


def _framed(document: dict[str, Any] | str) -> bytes:
    if isinstance(document, str):
        if "\r" in document:  # a reader would take it for a line's end, and make a line feed of it
            raise HttpError("an event's text cannot hold a carriage return; yield it in a dict", 500)
        return b"data: %b\n\n" % document.encode().replace(b"\n", b"\ndata: ")
    data = documents.encode(document)
    for character in "" if data.isascii() else "\x85\u2028\u2029":  # some clients end a line at these
        data = data.replace(character.encode(), b"\\u%04x" % ord(character))
    return b"data: %b\n\n" % data
