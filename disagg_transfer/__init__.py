"""Moves tensors between the roles of a split model. See docs/client.md and docs/handlers.md."""

from importlib import import_module
from typing import TYPE_CHECKING

from disagg_transfer.errors import (
    ConfigError,
    DisaggError,
    DuplicateRequest,
    InvalidRequest,
    Lost,
    Overloaded,
    PayloadError,
    RequestCancelled,
    RequestFailed,
    RequestTimedOut,
    Restarted,
    Unreachable,
)

if TYPE_CHECKING:
    from disagg_transfer.cache.canary import CacheCanary
    from disagg_transfer.client.asynchronous import AsyncClient, AsyncRequest
    from disagg_transfer.client.blocking import Client, Request
    from disagg_transfer.client.events import Event
    from disagg_transfer.payload.markers import Pages, Route, Shard, Spread
    from disagg_transfer.payload.registry import register_type
    from disagg_transfer.runner.job import Job
    from disagg_transfer.runner.runner import Runner
else:
    # Imported on first use, so that controller and daemon start without numpy and its threads.
    _MODULES = {
        "AsyncClient": "client.asynchronous",
        "AsyncRequest": "client.asynchronous",
        "CacheCanary": "cache.canary",
        "Client": "client.blocking",
        "Request": "client.blocking",
        "Event": "client.events",
        "Pages": "payload.markers",
        "Route": "payload.markers",
        "Shard": "payload.markers",
        "Spread": "payload.markers",
        "register_type": "payload.registry",
        "Job": "runner.job",
        "Runner": "runner.runner",
    }

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__():
        return __all__


__all__ = [
    "AsyncClient",
    "AsyncRequest",
    "CacheCanary",
    "Client",
    "ConfigError",
    "DisaggError",
    "DuplicateRequest",
    "Event",
    "InvalidRequest",
    "Job",
    "Lost",
    "Overloaded",
    "Pages",
    "PayloadError",
    "Request",
    "RequestCancelled",
    "RequestFailed",
    "RequestTimedOut",
    "Restarted",
    "Route",
    "Runner",
    "Shard",
    "Spread",
    "Unreachable",
    "register_type",
]
