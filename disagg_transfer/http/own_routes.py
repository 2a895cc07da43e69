"""A program's own routes, with the limits, hang-ups and errors of the front end's."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from disagg_transfer.client.asynchronous import AsyncClient, AsyncRequest
from disagg_transfer.client.submission import Submission
from disagg_transfer.config import Config
from disagg_transfer.http import documents
from disagg_transfer.http.body import Memory, Share, read_body
from disagg_transfer.http.errors import describe
from disagg_transfer.http.exchange import send_in_pieces, under_callers_trace, until_hung_up
from disagg_transfer.http.stream import Events, EventStream

Endpoint = Callable[[Any, AsyncClient], Awaitable[dict[str, Any] | Events]]
ErrorBody = Callable[[int, str], dict[str, Any]]


@dataclass(frozen=True)
class OwnRoutes:
    endpoints: Mapping[str, Endpoint]
    error_body: ErrorBody | None


class _RouteClient(AsyncClient):
    """The front end's client as one call of a route sees it. It knows which requests that call has made."""

    __slots__ = ("_requests",)

    def __init__(self, shared: AsyncClient) -> None:
        self.__dict__ = vars(shared)
        self._requests: list[AsyncRequest] = []

    async def cancel_requests(self) -> None:
        for request in self._requests:
            await request.cancel()

    async def _start(self, submission: Submission) -> AsyncRequest:
        request = await super()._start(submission)
        self._requests = [each for each in (*self._requests, request) if not each._submission.over]
        return request


@dataclass(frozen=True)
class OwnExchange:
    """An ASGI application."""

    client: AsyncClient
    config: Config
    memory: Memory
    endpoint: Endpoint
    error_body: ErrorBody | None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, share = Request(scope, receive), Share(self.memory)
        client = _RouteClient(self.client)
        try:
            try:
                body = await read_body(request, self.config.http.max_body_bytes, share)
                document = await asyncio.to_thread(documents.decode, body, "the body")
                with under_callers_trace(self.client, request):
                    async with until_hung_up(receive):
                        answer = await self.endpoint(document, client)
                        if isinstance(answer, AsyncGenerator):
                            if not await EventStream(answer, self._describe, share).send_to(send, []):
                                await client.cancel_requests()
                            return
                response = await asyncio.to_thread(documents.response, answer)
                share.take(len(response.body))
            except ClientDisconnect:
                await client.cancel_requests()
                return
            except Exception as error:
                await client.cancel_requests()
                status, document = self._describe(error)
                response = documents.response(document, status)
            await send_in_pieces(send, response, [])
        finally:
            share.give_back(share.held_bytes)

    def _describe(self, error: Exception) -> tuple[int, dict[str, Any]]:
        status, document = describe(error)
        return status, self.error_body(status, document["error"]) if self.error_body else document
