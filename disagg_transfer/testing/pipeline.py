"""Loads a pipeline's handlers, and calls them one role at a time until a request is over."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from disagg_transfer.client.events import Event
from disagg_transfer.client.store import Put
from disagg_transfer.config import Config, RoleConfig, load_config
from disagg_transfer.config.graph import CLIENT_NAME
from disagg_transfer.errors import ConfigError, DisaggError
from disagg_transfer.payload.values import StoredValues
from disagg_transfer.runner.caches import Caches
from disagg_transfer.runner.handler import Handler, find_handler, hidden_files
from disagg_transfer.runner.job import Job, find_execution
from disagg_transfer.testing.client import Chunks, Client, Request
from disagg_transfer.testing.cores import Cores
from disagg_transfer.testing.role_process import RoleProcess
from disagg_transfer.testing.roles import Roles, attach, jobs_of, take
from disagg_transfer.wire import client as wire
from disagg_transfer.wire.arguments import checked_keeping, checked_key, checked_prefix, checked_wait
from disagg_transfer.wire.common import Keeping

Source = str | os.PathLike[str] | Sequence[Callable[..., Any]]
_folders = set[str]()  # of the files that have been loaded


@dataclass(frozen=True)
class Outcome:
    """What one request gave under `testing`.

    Attributes:
        result: The last role's output.
        events: What the handlers emitted and the last role streamed, in order.
    """

    result: dict[str, Any]
    events: list[Event]


class Pipeline:
    """A pipeline whose handlers run in this process, one role at a time, for tests and debuggers.

        with testing.Pipeline("pipeline.toml") as pipeline:
            assert pipeline.run({"prompt": "a cat"}).result == {"mean": 5.0}

    Each role has one replica and one rank, and a stream's writer ends before its reader starts. No deadline
    or limit on memory applies. The handlers and the store last until `close`. See docs/handlers.md.

    Args:
        pipeline: The path of a TOML file, or a list of unbatched handlers to run as a chain.

    Raises:
        ConfigError: The file is wrong, or one of its roles has no `handler`.
    """

    def __init__(self, pipeline: Source) -> None:
        if isinstance(pipeline, list | tuple) and pipeline:
            self._config = _chain(pipeline)
            given = list(pipeline)
            folder = None
        elif isinstance(pipeline, str | os.PathLike):
            self._config = load_config(pipeline)
            given = []
            folder = self._config.path.parent
        else:
            raise TypeError(f"a pipeline is a file's path or a list of handlers, not {pipeline!r}")
        processes = [RoleProcess(role, folder) for role in self._config.roles]
        with ExitStack() as stack:
            handlers = []
            for index, (role, process) in enumerate(zip(self._config.roles, processes, strict=True)):
                with process.importing():
                    found = given[index] if given else _find(role, self._config)
                with process.running():
                    handler = Handler(found, role.options, role.batch, subscribes=bool(role.subscribe))
                stack.callback(_close, handler, process)
                handlers.append(handler)
            cores = Cores(self._config)
            client = Client(cores)
            self._client: Client | None = client
            self._roles = Roles(cores, handlers, processes, client)
            stack.callback(self._roles.close)
            self._resources = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Empties the store, and calls each handler's `close`. Tensors that you have kept stay valid."""
        self._client = None
        self._resources.close()

    def run(
        self,
        inputs: Mapping[str, Any],
        *,
        params: Mapping[str, Any] | None = None,
        chunks: Chunks | None = None,
    ) -> Outcome:
        """Runs one request through the handlers, and returns its result and its events.

        A handler's exception is raised as it is. Any other failure raises the error that a client would get.

        Args:
            inputs: The request's payload.
            params: Small settings, which every role sees as `job.params`.
            chunks: The client's whole stream, for a role with `stream_from = "@client"`.
        """
        client = self._open_client()
        request = Request(inputs, params, chunks)
        try:
            client.submit(request)
            while not request.submission.over:
                self._roles.serve_first_ready()
                client.send()
        finally:
            client.withdraw(request)
            self._roles.tidy_up()
        return Outcome(request.submission.result(), request.events)

    def put(
        self,
        key: str,
        payload: Mapping[str, Any],
        *,
        ttl: float | None = None,
        copies: int = 2,
        cache: bool = False,
    ) -> int:
        """Replaces a key's value in the store, and returns the new version.

        Subscribers apply the value before their next job. The arguments are those of `Client.put`, and `ttl`
        is in seconds of real time.
        """
        return self._open_client().put(Put(key, payload, checked_keeping(ttl, copies, cache)))

    def publish(self, key: str, payload: Mapping[str, Any], *, timeout: float | None = None) -> int:
        """Replaces a key's value, calls each subscriber's `update`, and returns the new version.

        An exception in an `update` is raised as it is. The arguments are those of `Client.publish`.
        """
        client = self._open_client()
        put = Put(key, payload, Keeping(), publishes=True, timeout=timeout)
        return client.put(put, meanwhile=self._roles.apply_updates)

    def get(self, key: str, *, timeout: float | None = 0) -> StoredValues | None:
        """Returns a key's value, as a read-only mapping with a `version`, or None if it has no value.

        It never waits, whatever `timeout` says, since no role could put the value meanwhile.
        """
        checked_wait(timeout)
        return self._open_client().get(checked_key(key))

    def delete(self, key: str) -> bool:
        """Deletes a key from the store, and returns whether it had a value."""
        key = checked_key(key)
        return bool(self._open_client().ask(lambda call: wire.Delete(call, key)))

    def keys(self, prefix: str = "") -> list[str]:
        """Returns the store's keys that begin with `prefix`, sorted."""
        prefix = checked_prefix(prefix)
        return list(self._open_client().ask(lambda call: wire.Keys(call, prefix)))

    def _open_client(self) -> Client:
        if self._client is None:
            raise DisaggError("this pipeline is closed")
        return self._client


def run(
    pipeline: Source,
    inputs: Mapping[str, Any],
    *,
    params: Mapping[str, Any] | None = None,
    chunks: Chunks | None = None,
) -> Outcome:
    """Runs one request through a pipeline's handlers in this process, and returns its result and events.

    It loads the handlers, starts with an empty store, and closes both afterwards. For several requests, use a
    Pipeline. A handler's exception is raised as it is. Any other failure raises the error that a client would
    get.

    Args:
        pipeline: The path of a TOML file, or a list of unbatched handlers to run as a chain.
        inputs: The request's payload.
        params: Small settings, which every role sees as `job.params`.
        chunks: The client's whole stream, for a role with `stream_from = "@client"`.
    """
    with Pipeline(pipeline) as loaded:
        return loaded.run(inputs, params=params, chunks=chunks)


def job(
    inputs: Mapping[str, Any], params: Mapping[str, Any] | None = None, *, chunks: Chunks | None = None
) -> Job:
    """Returns a Job with which a test can call a handler directly.

    The job has an empty store of its own. What it emits or streams is checked, and then dropped. Keep the job
    in a variable while you read its `inputs`, which close when the job is garbage-collected.

    Args:
        inputs: What the job has as `job.inputs`.
        params: What the job has as `job.params`.
        chunks: The whole stream that `job.chunks()` yields.
    """
    request = Request(inputs, params, chunks)
    cores = Cores(Config((RoleConfig("handler", stream_from=None if chunks is None else CLIENT_NAME),)))
    (worker,) = cores.mail
    client = Client(cores)
    connection = attach(cores, worker, lambda posted: client.send())
    client.submit(request)
    if request.submission.over:  # the controller has refused it
        request.submission.result()
    (taken,) = jobs_of(take(connection, max_jobs=1), connection, Caches(connection, find_execution))
    return taken


def _close(handler: Handler, process: RoleProcess) -> None:
    with process.running():
        handler.close()


def _find(role: RoleConfig, config: Config) -> Any:
    if not role.handler:
        raise ConfigError(f"{config.path}: role {role.name} has no handler for `testing` to call")
    folder = str(config.path.parent)
    for name in hidden_files(folder):  # two pipelines may each have a model.py
        imported_from = Path(getattr(sys.modules.get(name), "__file__", None) or "")
        if any(map(imported_from.is_relative_to, _homes(name))):
            for module in [each for each in sys.modules if each.partition(".")[0] == name]:
                del sys.modules[module]
    _folders.add(folder)
    return find_handler(role.handler, folder)


def _homes(name: str) -> list[Path]:
    """Where a module of that name would lie in the earlier pipelines' folders."""
    return [Path(folder, name + suffix) for folder in _folders for suffix in ("", ".py")]


def _chain(handlers: Sequence[Callable[..., Any]]) -> Config:
    """Each role has its handler's name, with its place after that if the name is taken."""
    names: list[str] = []
    for handler in handlers:
        name = getattr(handler, "__name__", type(handler).__name__).strip("<>")
        names.append(f"{name}-{len(names)}" if name in names else name)
    return Config(tuple(map(RoleConfig, names)))
