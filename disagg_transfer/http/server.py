"""The front end's process: its socket, its connections, and how it stops."""

import asyncio
import contextlib
import gc
import logging
import os
import re
import socket
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h11
import torch
import uvicorn
import uvloop
from uvicorn.protocols.http.h11_impl import H11Protocol

from disagg_transfer.client.asynchronous import AsyncClient
from disagg_transfer.config import Config, load_config
from disagg_transfer.errors import ConfigError, DisaggError
from disagg_transfer.http.access import Access
from disagg_transfer.http.app import build_app
from disagg_transfer.http.body import PAUSE_S
from disagg_transfer.http.own_routes import Endpoint, ErrorBody, OwnRoutes
from disagg_transfer.http.stream import KEEP_ALIVE_S
from disagg_transfer.http.websocket import WebSocket
from disagg_transfer.system.addresses import is_loopback, with_port
from disagg_transfer.system.logs import configure_logging
from disagg_transfer.system.service import Service
from disagg_transfer.wire.keys import resolve
from disagg_transfer.wire.owners import owner_of_far_end

log = logging.getLogger(__name__)

_IDLE_S = 75  # longer than load balancers keep a connection, so that they close it first
_TICK_S = 0.25
_SESSION_PATH = re.compile(r"/v2/models/[^/]+(/versions/[^/]+)?/session")
_SWITCH_INTERVAL_S = 0.0002  # during a conversion, the event loop waits this long after each system call


class _Connection(H11Protocol):
    """A connection on h11, because uvicorn's other parser takes headers of any size."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        is_local = self.server and is_loopback(self.server[0])
        user = owner_of_far_end(transport.get_extra_info("socket").fileno()) if is_local else None
        self.app_state = {"user": user}
        self._idle_check = self.loop.call_later(_IDLE_S, self._close_if_idle, None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._idle_check.cancel()
        super().connection_lost(exc)

    def handle_websocket_upgrade(self, event: h11.Request) -> None:
        self._idle_check.cancel()  # the transport is the WebSocket's from here on
        super().handle_websocket_upgrade(event)

    def _should_upgrade_to_ws(self) -> bool:
        """Uvicorn would pass HTTP/1.0 on as 1.1, and so hide that sign of a proxy."""
        return self.scope["http_version"] == "1.1" and bool(_SESSION_PATH.fullmatch(self.scope["path"]))

    def _unsupported_upgrade_warning(self) -> None:
        """`curl --http2` and Java offer HTTP/2, and uvicorn would advise installing a WebSocket library."""

    def _close_if_idle(self, finished_before: object) -> None:
        """Closes a connection that sends no request. uvicorn would wait for ever for a request's headers."""
        if self.cycle is finished_before:
            self.transport.close()
        else:
            finished = self.cycle if self.cycle.response_complete else None
            self._idle_check = self.loop.call_later(_IDLE_S, self._close_if_idle, finished)


class _Server(uvicorn.Server):
    def capture_signals(self) -> Any:
        return contextlib.nullcontext()  # the Service handles the signals


def serve_routes(
    config_file: str | os.PathLike[str],
    routes: Mapping[str, Endpoint],
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    error_body: ErrorBody | None = None,
) -> None:
    """Runs an HTTP front end for a running pipeline, with your own routes beside the usual ones.

    It blocks until SIGINT, or until the open requests have their answers after SIGTERM. Call it on the main
    thread of a process of its own: it handles those signals, and limits torch to one thread. Routes run on
    its event loop, so they must not block. See docs/http.md.

    Args:
        config_file: The pipeline's TOML file, which gives the controller's address, the key and the limits.
        routes: An async function for each route. A key such as "/caption" is a POST, and one such as "GET
            /models" a GET. The function gets the body's JSON, or None for a GET, and an AsyncClient. It
            returns a dict, or yields dicts and strings to send as server-sent events. It may raise
            InvalidRequest for a 400.
        host: The address to listen on.
        port: The port to listen on.
        error_body: Makes the JSON of your routes' errors, from the HTTP status and the message.

    Raises:
        ConfigError: The file or a route's key is wrong, or the port cannot be opened.
        DisaggError: A second signal cut the drain short while requests were open.
    """
    if not logging.getLogger().handlers:
        configure_logging("http")
    config = load_config(config_file)
    key_file = config.beside(config.security.client_key_file or config.security.key_file)
    uvloop.run(serve(config, host, port, key_file, OwnRoutes(routes, error_body)))


async def serve(
    config: Config, host: str, port: int, key_file: Path | None, own: OwnRoutes | None = None
) -> None:
    access = Access.of(config, host)
    service = Service()
    # One connection's fault must not end the others, and no books here can be wrong.
    asyncio.get_running_loop().set_exception_handler(None)
    torch.set_num_threads(1)  # the cores belong to the runners
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    gc.freeze()  # a pass over all that torch has imported would pause every request for a tenth of a second
    async with AsyncClient(
        config.controller.address, key_file, pipeline=config.name, insecure=config.security.insecure
    ) as client:
        settings = uvicorn.Config(
            access.guard(build_app(client, config, own)),
            http=_Connection,
            ws=WebSocket,
            ws_max_size=config.http.max_body_bytes,
            ws_ping_interval=KEEP_ALIVE_S,
            ws_ping_timeout=None,  # a pong waits behind the chunks that a slow role has not read
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_IDLE_S,
        )
        server = _Server(settings)
        listener = _listen(host, port)
        own_host, own_port, *_ = listener.getsockname()
        log.info("serving http://%s/v2/models/%s", with_port(own_host, own_port), config.name)
        serving = asyncio.create_task(server.serve([listener]))
        serving.add_done_callback(lambda _: service.stop())

        def drain() -> None:
            log.info("draining %d requests", len(server.server_state.tasks))
            server.should_exit = True

        service.on_terminate = drain
        service.set_ready(True)
        await service.run(lambda: None, _TICK_S)
        given_up = len(server.server_state.tasks) if server.should_exit else 0
        server.should_exit = True
        while not serving.done():
            for connection in list(server.server_state.connections):
                connection.transport.abort()
            await asyncio.wait([serving], timeout=_TICK_S)
        await serving
    if given_up:
        raise DisaggError(f"the drain was cut short, and gave up {given_up} requests")


def _listen(host: str, port: int) -> socket.socket:
    address = resolve(host)
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        listener = socket.create_server((address, port), family=family, dualstack_ipv6=address == "::")
    except OSError as error:
        raise ConfigError(f"cannot listen for HTTP on {with_port(host, port)}: {error.strerror}") from None
    # Connections inherit these, so the kernel hangs up on a caller that has vanished or reads nothing.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(PAUSE_S * 1000))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, int(PAUSE_S))
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return listener
