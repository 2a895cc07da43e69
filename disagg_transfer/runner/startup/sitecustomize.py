"""Keeps the store of `torch.distributed.init_process_group` on loopback, if that is where it was asked for.

Torch's store has no authentication, and listens on every interface whatever MASTER_ADDR says. A daemon puts
this folder on its runners' PYTHONPATH, since a role's `command` may make its group before it imports us. So
this file uses only the standard library, and torch is not imported before the program does that itself.
"""

import os
import socket
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

_LOOPBACK = "127.0.0.1"


def _listen_on_loopback(rendezvous: Any) -> None:
    create_store = rendezvous._create_c10d_store

    def create_store_on_loopback(hostname: str, port: int, rank: int, *others: Any, **named: Any) -> Any:
        if rank != 0 or not port or hostname not in (_LOOPBACK, "localhost"):
            return create_store(hostname, port, rank, *others, **named)
        try:
            listener = socket.create_server((_LOOPBACK, port))
        except OSError:  # a store is there already, or torch will say what is wrong
            return create_store(hostname, port, rank, *others, **named)
        # The stores of one process share their port's server, so torch's own uses this one's socket.
        first_tenant = rendezvous.TCPStore(
            _LOOPBACK, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
        )
        store = create_store(hostname, port, rank, *others, **named)
        del first_tenant
        return store

    rendezvous._create_c10d_store = create_store_on_loopback


class _RendezvousLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _listen_on_loopback(module)


class _RendezvousFinder:
    def find_spec(self, name: str, path: "Sequence[str] | None" = None, target: Any = None) -> Any:
        if name != "torch.distributed.rendezvous":
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin:
            spec.loader = _RendezvousLoader(name, spec.origin)
        return spec


def _run_the_module_that_this_one_hides() -> None:
    sys.path[:] = [each for each in sys.path if each != os.path.dirname(__file__)]
    spec: ModuleSpec | None = PathFinder.find_spec(__name__)
    if spec and spec.loader:
        sys.modules[__name__] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[__name__])


sys.meta_path.insert(0, _RendezvousFinder())
_run_the_module_that_this_one_hides()
