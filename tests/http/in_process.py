"""The real application with no socket. Its client checks what it is given, and answers as the test says."""

import asyncio
import json
from types import SimpleNamespace

from disagg_transfer import Event
from disagg_transfer.client.submission import Caller
from disagg_transfer.config import parse_config
from disagg_transfer.http.app import build_app
from disagg_transfer.http.own_routes import OwnRoutes
from disagg_transfer.payload.small import pack_value, unpack_value
from tests.http.calling import MODEL, Answer


def arrived(value):
    return unpack_value(pack_value(value, "it"))


class App:
    def __init__(self, result=None, events=(), route=None, **http):
        self.calls = []
        self._result = result or {}
        self._events = events
        self.client = SimpleNamespace(_caller=Caller(1), run=self._run, submit=self._submit)
        own = OwnRoutes({"/own": route}, None) if route else None
        self._app = build_app(self.client, parse_config({"roles": [{"name": "a"}], "http": http}), own)

    def post(self, route, body, headers=None):
        sent = []
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        messages = [{"type": "http.request", "body": data}]

        async def receive():
            return messages.pop() if messages else await asyncio.Future()

        async def send(message):
            sent.append(message)

        pairs = [(name.lower().encode(), value.encode()) for name, value in (headers or {}).items()]
        path = route if route.startswith("/") else f"{MODEL}/{route}"
        asyncio.run(
            self._app({"type": "http", "method": "POST", "path": path, "headers": pairs}, receive, send)
        )
        start, *pieces = sent
        answered = {name.decode(): value.decode() for name, value in start["headers"]}
        return Answer(start["status"], answered, b"".join(piece["body"] for piece in pieces))

    async def _run(self, inputs, **arguments):
        self.calls.append(SimpleNamespace(inputs=arrived(inputs), **arguments))
        return arrived(self._result)

    async def _submit(self, inputs, **arguments):
        async def events():
            for value in self._events:
                yield Event("a", 1, arrived(value))

        async def cancel():
            return False

        return SimpleNamespace(events=events, result=lambda: self._run(inputs, **arguments), cancel=cancel)
