"""One POST, from its body to its answer."""

import asyncio
import contextlib
import traceback
import zlib
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import quote

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from disagg_transfer.client.asynchronous import AsyncClient
from disagg_transfer.config import Config
from disagg_transfer.http.body import ZLIB_FORMATS, Memory, Share, read_body
from disagg_transfer.http.call import MODEL_VERSION, Call
from disagg_transfer.http.documents import error_response
from disagg_transfer.http.errors import HttpError, brief, describe
from disagg_transfer.http.generate import describe_event, describe_result
from disagg_transfer.http.stream import Events, EventStream
from disagg_transfer.limits import INLINE_BYTES, MIB

Parser = Callable[[bytearray, Mapping[str, str], Config], Call]
Renderer = Callable[[dict[str, Any], Call, Config], tuple[bytes, dict[str, str]]]


def check_model(request: Request, config: Config) -> None:
    path = request.path_params
    if path.get("model", config.name) != config.name or path.get("version", MODEL_VERSION) != MODEL_VERSION:
        served = f"{config.name!r}, version {MODEL_VERSION}"
        raise HttpError(f"there is no model {brief('/'.join(path.values()))}; the only one is {served}", 404)


@dataclass(frozen=True)
class Exchange:
    """An ASGI application. Without `render` it answers with a stream."""

    client: AsyncClient
    config: Config
    memory: Memory
    parse: Parser
    render: Renderer | None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, share, headers = Request(scope, receive), Share(self.memory), []
        try:
            try:
                call = await self._read(request, share)
                headers.append((b"x-request-id", quote(call.arguments["request_id"]).encode()))
                with under_callers_trace(self.client, request):
                    async with until_hung_up(receive):
                        if self.render is None:
                            await EventStream(self._events(call), describe, share).send_to(send, headers)
                            return
                        result = await self.client.run(call.inputs, **call.arguments)
                render = partial(self.render, result, call, self.config)
                rendered = render() if _is_small(result) else await asyncio.to_thread(render)
                response = await _compressed(request, *rendered)
                share.give_back(share.held_bytes)
                share.take(len(response.body))
                del call, result, render
            except ClientDisconnect:
                return
            except Exception as error:
                response = error_response(error)
                # Its frames are in a cycle, and would keep the body until the next collection.
                traceback.clear_frames(error.__traceback__)
                error.__traceback__ = None
            await send_in_pieces(send, response, headers)
        finally:
            share.give_back(share.held_bytes)

    async def _read(self, request: Request, share: Share) -> Call:
        check_model(request, self.config)
        body = await read_body(request, self.config.http.max_body_bytes, share)
        if len(body) <= INLINE_BYTES:
            return self.parse(body, request.headers, self.config)
        return await asyncio.to_thread(self.parse, body, request.headers, self.config)

    async def _events(self, call: Call) -> Events:
        submitted = await self.client.submit(call.inputs, **call.arguments)
        try:
            async for event in submitted.events():
                yield describe_event(event, self.config)
            if result := await submitted.result():
                yield describe_result(result, self.config)
        finally:
            await submitted.cancel()


def under_callers_trace(client: AsyncClient, request: Request) -> contextlib.AbstractContextManager[Any]:
    tracing = client._caller.tracing
    return tracing.under(request.headers) if tracing else contextlib.nullcontext()


def _is_small(result: dict[str, Any]) -> bool:
    return all(
        len(value) <= INLINE_BYTES
        if isinstance(value, str | bytes)
        else isinstance(value, int | float | None)
        for value in result.values()
    )


@contextlib.asynccontextmanager
async def until_hung_up(receive: Receive) -> AsyncIterator[None]:
    """Cancels the block, and with it the request, when the caller goes away."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        block.reschedule(0)

    try:
        async with asyncio.timeout(None) as block:
            watcher = asyncio.create_task(watch())
            try:
                yield
            finally:
                watcher.cancel()
    except TimeoutError:
        if not block.expired():
            raise
        raise ClientDisconnect from None


async def _compressed(request: Request, body: bytes, headers: dict[str, str]) -> Response:
    """Only if one coding is asked for. Most clients list several unasked, and tensors shrink little."""
    if (coding := request.headers.get("Accept-Encoding")) in ZLIB_FORMATS:
        body = await asyncio.to_thread(zlib.compress, body, 1, ZLIB_FORMATS[coding])
        headers["Content-Encoding"] = coding
    return Response(body, headers=headers)


async def send_in_pieces(send: Send, response: Response, headers: list[tuple[bytes, bytes]]) -> None:
    """So what a slow caller has not read stays here, where it is counted."""
    headers, body = response.raw_headers + headers, response.body
    await send({"type": "http.response.start", "status": response.status_code, "headers": headers})
    for start in range(0, len(body), MIB):
        more = start + MIB < len(body)
        await send({"type": "http.response.body", "body": body[start : start + MIB], "more_body": more})
