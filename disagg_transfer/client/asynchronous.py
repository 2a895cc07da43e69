"""The client for programs that run an event loop."""

import asyncio
import logging
import math
import os
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any, Self, overload

from disagg_transfer.client import sharing, store
from disagg_transfer.client.connection import Target
from disagg_transfer.client.events import Event, unpacked
from disagg_transfer.client.inputs import PackedInputs
from disagg_transfer.client.session import Fields, Session
from disagg_transfer.client.submission import Caller, Options, Submission
from disagg_transfer.config import ControllerConfig
from disagg_transfer.errors import Unreachable
from disagg_transfer.payload.values import StoredValues
from disagg_transfer.system.limits import LISTED_REQUESTS, LOAD_TIMEOUT_S, MOST_REPLICAS
from disagg_transfer.system.logs import printable
from disagg_transfer.telemetry import tracing_if_wanted
from disagg_transfer.wire import client as wire
from disagg_transfer.wire.arguments import (
    checked_count,
    checked_id,
    checked_keeping,
    checked_key,
    checked_prefix,
    checked_timeout,
    checked_wait,
)
from disagg_transfer.wire.common import Keeping

log = logging.getLogger(__name__)


class AsyncRequest:
    """A request that the controller has accepted, from `AsyncClient.submit` or `AsyncClient.open`.

    Attributes:
        request_id: The request's id, which `status`, `trace` and `cancel` take.
    """

    def __init__(self, session: Session, submission: Submission) -> None:
        self._session = session
        self._submission = submission
        self.request_id = submission.request_id

    async def result(self, timeout: float | None = None) -> dict[str, Any]:
        """Waits for the request to end, and returns the last role's output.

        Its tensors are on the CPU, and you may change and keep them.

        Args:
            timeout: The most seconds to wait, or None to wait until the request ends.

        Raises:
            TimeoutError: `timeout` passed. The request goes on, and you may call this again.
            RequestFailed: The request failed. The error's `kind` says why.
            RequestTimedOut: The request's own deadline passed.
            RequestCancelled: The request was cancelled, or its client was closed.
        """
        await self._until_over(checked_timeout(timeout))
        return self._submission.result()

    async def events(self, *, restarts: bool = False) -> AsyncIterator[Event]:
        """Yields the request's events as they arrive, each once, until the request ends.

        Events are what handlers emit and what the last role streams. After the last event, this raises the
        request's error, as `result` would. If you cancelled the request yourself, the loop just ends.

        If a role runs again after a fault and repeats its events, the repeats are dropped.

        Args:
            restarts: Yield the events of every attempt instead. When an event has a higher `attempt`, discard
                the earlier events of its role.

        Raises:
            Restarted: A role ran again and sent different events. With `restarts`, only if it ran again and
                sent none. The result is not affected.
            Overloaded: Over 64 MiB of events went unread, so later ones were dropped.
        """
        with self._submission.reading():
            while event := await self._next_event(restarts=restarts):
                yield unpacked(event)

    async def send(self, chunk: Mapping[str, Any]) -> bool:
        """Adds a chunk, which is a dict, to the stream of a request from `open`.

        It waits while a reader is more than its `stream_window` behind. You may overwrite the chunk's values
        afterwards. If the request has failed, this raises the request's error.

        Returns:
            True, or False if every reader has finished. The chunk is then dropped.

        Raises:
            PayloadError: The chunk cannot be sent.
            DisaggError: The request is not from `open`, or `end` has been called.
        """
        return await self._send(self._submission.pack_chunk(chunk))

    async def end(self) -> None:
        """Says that the stream of a request from `open` is complete.

        The reader's `job.chunks()` loop ends only after this call. Without it, the reader waits until the
        request's deadline.
        """
        self._check_loop()
        self._session.end_stream(self._submission)

    async def cancel(self) -> bool:
        """Cancels the request. Returns False if it was over already."""
        self._check_loop()
        return self._session.withdraw(self._submission)

    async def _send(self, packed: PackedInputs) -> bool:
        self._check_loop()
        return await self._session.send_chunk(self._submission, packed)

    async def _until_over(self, timeout: float | None) -> None:
        self._check_loop()
        await self._submission.until_over(timeout)

    async def _next_event(self, *, restarts: bool) -> wire.Event | None:
        self._check_loop()
        event = await self._submission.next_event(restarts=restarts)
        self._session.acknowledge(self._submission)
        return event

    def _check_loop(self) -> None:
        if not self._submission.over:
            self._session.check_loop()


class AsyncClient:
    """Submits requests to a pipeline from an event loop. It has the same methods as Client, awaited.

        async with AsyncClient("tcp://127.0.0.1:5570") as client:
            result = await client.run({"prompt": "a cat"})

    It connects on first use, and reconnects by itself. Any call raises Unreachable if the controller does not
    answer within `connect_timeout`. It belongs to the event loop that first uses it. That loop waits while a
    payload is copied and hashed for sending. See docs/client.md.
    """

    def __init__(
        self,
        address: str = ControllerConfig.address,
        key_file: str | os.PathLike[str] | None = None,
        *,
        connect_timeout: float | None = 10.0,
        pipeline: str | None = None,
        insecure: bool = False,
    ) -> None:
        """Makes a client, which connects on first use.

        Args:
            address: The controller's address, as "tcp://HOST:PORT".
            key_file: The path of `client.key`, if the pipeline uses keys.
            connect_timeout: Seconds that a call waits for a controller that does not answer, before it raises
                Unreachable. None sets no limit.
            pipeline: The pipeline's `name`. If the controller has another name, calls raise Unreachable.
            insecure: Without a key, talk even to another user's controller on this host.

        Raises:
            ConfigError: The address or the key file is not valid.
        """
        self._target = Target.of(address, key_file, pipeline, insecure=insecure)
        patience_s = checked_timeout(connect_timeout, "connect_timeout")
        self._caller = Caller(math.inf if patience_s is None else patience_s, tracing_if_wanted())
        self._session: Session | None = None
        self._closed = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Cancels the client's open requests and disconnects. Later calls raise Unreachable."""
        self._close()
        if self._caller.tracing:
            await self._caller.tracing.finished()

    async def run(
        self,
        inputs: Mapping[str, Any],
        *,
        params: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        request_id: str | None = None,
        max_attempts: int | None = None,
        priority: int = 0,
        affinity: str | None = None,
        worker: str | None = None,
    ) -> dict[str, Any]:
        """Submits a request, waits for it, and returns the last role's output, with its tensors on the CPU.

        `timeout` is the request's deadline, in seconds. Cancelling the task cancels the request. To receive
        events, use `submit`. `Client.run` describes the other arguments.

        A request that does not succeed raises RequestFailed, RequestTimedOut or RequestCancelled. One that is
        refused raises Overloaded, DuplicateRequest, PayloadError or Unreachable.
        """
        options = Options(
            params=params,
            timeout=timeout,
            request_id=request_id,
            max_attempts=max_attempts,
            priority=priority,
            affinity=affinity,
            worker=worker,
        )
        submission = Submission(self._caller, inputs, options, watch=False)
        await self._start(submission)
        return submission.result()

    async def submit(
        self,
        inputs: Mapping[str, Any],
        *,
        params: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        request_id: str | None = None,
        max_attempts: int | None = None,
        priority: int = 0,
        affinity: str | None = None,
        worker: str | None = None,
    ) -> AsyncRequest:
        """Submits a request, and returns an AsyncRequest once the controller has accepted it.

        You may then overwrite the inputs' values. Read the request's `events()` and its `result()`.

        The arguments are those of `Client.run`. `timeout` is the request's deadline in seconds, not a limit
        on this call. A request that is refused raises here, with Overloaded, DuplicateRequest, PayloadError
        or Unreachable.
        """
        options = Options(
            params=params,
            timeout=timeout,
            request_id=request_id,
            max_attempts=max_attempts,
            priority=priority,
            affinity=affinity,
            worker=worker,
        )
        submission = Submission(self._caller, inputs, options, watch=True)
        return await self._start(submission)

    async def open(
        self,
        inputs: Mapping[str, Any],
        *,
        params: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        request_id: str | None = None,
        max_attempts: int | None = None,
        priority: int = 0,
        affinity: str | None = None,
        worker: str | None = None,
    ) -> AsyncRequest:
        """Submits a request whose input goes on arriving, and returns an AsyncRequest once it is accepted.

        `send` the stream's chunks on that request, and then `end` it. A role with `stream_from = "@client"`
        reads them. See docs/sessions.md.

        The arguments and errors are those of `submit`. `timeout` is in seconds, and covers the whole session.
        If no role reads the client's stream, this raises ConfigError.
        """
        options = Options(
            params=params,
            timeout=timeout,
            request_id=request_id,
            max_attempts=max_attempts,
            priority=priority,
            affinity=affinity,
            worker=worker,
        )
        submission = Submission(self._caller, inputs, options, watch=True, streams=True)
        return await self._start(submission)

    async def put(
        self,
        key: str,
        payload: Mapping[str, Any],
        *,
        ttl: float | None = None,
        copies: int = 2,
        cache: bool = False,
    ) -> int:
        """Replaces a key's value in the store, and returns the new version once `copies` workers have it.

        `ttl` is the seconds after which the key is deleted. With `cache` there is one copy, which may be
        evicted. A `put` that raises may still have taken effect. `Client.put` lists the errors.
        """
        put = store.Put(key, payload, checked_keeping(ttl, copies, cache))
        return await self._put(put)

    async def publish(self, key: str, payload: Mapping[str, Any], *, timeout: float | None = None) -> int:
        """Replaces a key's value, and returns the new version once every live subscriber has applied it.

        It raises RequestFailed if a subscriber's `update` raises, and TimeoutError after `timeout` seconds,
        which default to the controller's `request_timeout`. `Client.publish` has the details.
        """
        put = store.Put(key, payload, Keeping(), publishes=True, timeout=timeout)
        return await self._put(put)

    async def get(self, key: str, *, timeout: float | None = 0) -> StoredValues | None:
        """Returns a key's value from the store, or None if it has no value within `timeout`.

        The value is a read-only mapping with a `version`. Its tensors are on the CPU, in the client's own
        memory.

        Args:
            key: The key.
            timeout: Seconds to wait for the key to have a value, or None for no limit.

        Raises:
            Lost: Every copy of the value is gone.
        """
        return await store.get(self._open_session, self._caller, checked_key(key), checked_wait(timeout))

    async def delete(self, key: str) -> bool:
        """Deletes a key from the store, and returns whether it had a value.

        Subscribers keep the value that they have applied.
        """
        return bool(await self._ask(wire.Delete, checked_key(key)))

    async def keys(self, prefix: str = "") -> list[str]:
        """Returns the store's keys that begin with `prefix`, sorted."""
        return list(await self._ask(wire.Keys, checked_prefix(prefix)))

    async def cancel(self, request_id: str) -> bool:
        """Cancels the request with this id, whichever client made it. Returns whether it was active."""
        checked = checked_id(request_id, "request_id")
        return await self._open_session().cancel(self._caller, checked)

    @overload
    async def status(self) -> dict[str, Any]: ...
    @overload
    async def status(self, request_id: str) -> dict[str, Any] | None: ...
    async def status(self, request_id: str | None = None) -> Any:
        """Returns the pipeline's status, or with `request_id` that request's, or None for an unknown id.

        The pipeline's status has its `requests`, `roles`, `workers` and `store`. A request's has its `state`,
        `roles`, `error` and `history`. docs/client.md lists every field.
        """
        checked = None if request_id is None else checked_id(request_id, "request_id")
        return await self._ask(wire.Status, checked)

    async def trace(self, request_id: str) -> dict[str, Any] | None:
        """Returns where a request's time went, or None if the controller does not know the id.

        The dict is the request's `status`, plus its `jobs` with their timed `spans`. The controller remembers
        a finished request for up to 10 minutes. docs/client.md lists every field.
        """
        trace = await self._ask(wire.Trace, checked_id(request_id, "request_id"))
        return None if trace is None else dict(trace)

    async def requests(
        self, *, active: bool = False, slowest: bool = False, failed: bool = False, limit: int = 20
    ) -> list[dict[str, Any]]:
        """Lists up to `limit` of the requests that the controller remembers, newest first.

        `active` and `failed` list only those, and `slowest` puts the slowest first. Each is a dict with
        `request_id`, `state`, `age_s`, `duration_s` and `error`.
        """
        if active and failed:
            raise ValueError("no request is both active and failed; ask for one of the two")
        limit = min(checked_count(limit, "limit"), LISTED_REQUESTS)
        return list(await self._ask(wire.Requests, bool(active), bool(slowest), bool(failed), limit))

    async def flush(self, timeout: float | None = None) -> list[str]:
        """Has every runner call its handler's `flush` or its `on_flush`, and returns the workers' names.

        Each runner flushes after the jobs that its worker already has. The store is not emptied.

        Args:
            timeout: The most seconds to wait for all runners, or None for no limit.

        Raises:
            RequestFailed: A runner's `flush` raised.
            TimeoutError: `timeout` passed.
        """
        try:
            async with asyncio.timeout(checked_timeout(timeout)):
                return list(await self._ask(wire.Flush))
        except TimeoutError:
            raise TimeoutError(f"not every runner has flushed within {timeout} s") from None

    async def drain(self, worker: str) -> None:
        """Gives the named worker no new work. It returns without waiting for the worker's jobs.

        The worker's state in `status` turns `drained` once it has finished them. If the pipeline uses keys,
        this needs the service key. An unknown worker raises Unreachable.
        """
        outage = await self._ask(wire.Drain, checked_id(worker, "worker"))
        if outage:
            log.warning("new requests will wait, because %s", printable(outage))

    async def undrain(self, worker: str) -> None:
        """Gives a drained worker work again, as soon as it has runners.

        If the pipeline uses keys, this needs the service key. An unknown worker raises Unreachable.
        """
        await self._ask(wire.Undrain, checked_id(worker, "worker"))

    async def reload(
        self, role: str | None = None, *, in_place: bool = False, timeout: float | None = LOAD_TIMEOUT_S
    ) -> list[str]:
        """Loads the code of one role or of all anew, switches to it, and returns the workers' names.

        `in_place` stops the old runners first. If a worker does not load within `timeout` seconds, this
        raises ConfigError. `Client.reload` has the details.
        """
        role = None if role is None else checked_id(role, "role")
        timeout_s = checked_timeout(math.inf if timeout is None else timeout) or 0.0
        return list(await self._ask(wire.Reload, role, bool(in_place), timeout_s))

    async def scale(self, role: str, replicas: int, *, timeout: float | None = LOAD_TIMEOUT_S) -> list[str]:
        """Has `up` start or drain workers until the role has `replicas`, and returns the workers' names.

        It raises ConfigError if that fails, and TimeoutError after `timeout` seconds. `Client.scale` has the
        details.
        """
        if checked_count(replicas, "replicas") > MOST_REPLICAS:
            raise ValueError(f"replicas must be at most {MOST_REPLICAS}, and is {replicas}")
        try:
            async with asyncio.timeout(checked_timeout(timeout)):
                return list(await self._ask(wire.Scale, checked_id(role, "role"), replicas))
        except TimeoutError:
            raise TimeoutError(f"workers of role {role} still load or drain after {timeout} s") from None

    async def violations(self) -> list[dict[str, Any]]:
        """Returns the last 1,000 cases of damage that the canary has found, oldest first.

        Each is a dict with a `kind`, `request_id` and `worker`. docs/canary.md lists every field.
        """
        return list(await self._ask(wire.Violations))

    async def _put(self, put: store.Put) -> int:
        return await put.run(self._open_session, self._caller)

    async def _describe_keys(self, prefix: str) -> list[dict[str, Any]]:
        return list(await self._ask(lambda call: wire.Keys(call, checked_prefix(prefix), described=True)))

    async def _probe(self, source: str, target: str) -> None:
        await self._ask(wire.Probe, source, target)

    async def _start(self, submission: Submission) -> AsyncRequest:
        try:
            session = self._open_session()
        except (Unreachable, RuntimeError):
            submission.release_inputs()  # the error's traceback would keep them
            raise
        await session.submit(submission)
        return AsyncRequest(session, submission)

    async def _ask(self, kind: Callable[[int, *Fields], wire.Call], *fields: *Fields) -> Any:
        return await self._open_session().ask(self._caller, kind, *fields)

    def _close(self) -> None:
        if self._session and not self._closed and not self._session.inherited:
            self._session.check_loop()
            self._session.leave(self._caller)
        self._closed = True

    def _open_session(self) -> Session:
        if self._closed:
            raise Unreachable("the client is closed")
        self._session = self._session or sharing.join(self._target, self._caller)
        self._session.check_loop()
        return self._session
