"""The client for programs without an event loop: an AsyncClient on the loop that they all share."""

import os
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, Self, overload

from disagg_transfer.client import store
from disagg_transfer.client.asynchronous import AsyncClient, AsyncRequest
from disagg_transfer.client.events import Event, unpacked
from disagg_transfer.client.loop_thread import loop_thread
from disagg_transfer.client.submission import Options, Submission
from disagg_transfer.config import ControllerConfig
from disagg_transfer.payload.values import StoredValues
from disagg_transfer.system.limits import LOAD_TIMEOUT_S
from disagg_transfer.wire.arguments import checked_keeping, checked_timeout
from disagg_transfer.wire.common import Keeping


class Request:
    """A request that the controller has accepted, from `Client.submit` or `Client.open`.

    Attributes:
        request_id: The request's id, which `status`, `trace` and `cancel` take.
    """

    def __init__(self, client: "Client", request: AsyncRequest) -> None:
        self._client = client  # it is kept because a client that is dropped closes
        self._request = request
        self.request_id = request.request_id

    def result(self, timeout: float | None = None) -> dict[str, Any]:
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
        submission = self._request._submission
        timeout = checked_timeout(timeout)
        if not submission.over:
            loop_thread.wait(self._request._until_over(timeout))
        return submission.result()

    def events(self, *, restarts: bool = False) -> Iterator[Event]:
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
        with self._request._submission.reading():
            while event := loop_thread.wait(self._request._next_event(restarts=restarts)):
                yield unpacked(event)

    def send(self, chunk: Mapping[str, Any]) -> bool:
        """Adds a chunk, which is a dict, to the stream of a request from `open`.

        It waits while a reader is more than its `stream_window` behind. You may overwrite the chunk's values
        afterwards. If the request has failed, this raises the request's error.

        Returns:
            True, or False if every reader has finished. The chunk is then dropped.

        Raises:
            PayloadError: The chunk cannot be sent.
            DisaggError: The request is not from `open`, or `end` has been called.
        """
        return loop_thread.wait(self._request._send(self._request._submission.pack_chunk(chunk)))

    def end(self) -> None:
        """Says that the stream of a request from `open` is complete.

        The reader's `job.chunks()` loop ends only after this call. Without it, the reader waits until the
        request's deadline.
        """
        loop_thread.wait(self._request.end())

    def cancel(self) -> bool:
        """Cancels the request. Returns False if it was over already."""
        return loop_thread.wait(self._request.cancel())


class Client:
    """Submits requests to a pipeline, uses its store, and controls its workers.

        with Client("tcp://127.0.0.1:5570") as client:
            result = client.run({"prompt": "a cat"})

    It connects on first use, and reconnects by itself. Any call raises Unreachable if the controller does not
    answer within `connect_timeout`. It is safe to share between threads, but a forked child must make its
    own. Closing the client, or dropping it and its requests, cancels those that are open. See docs/client.md.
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
        self._client = AsyncClient(
            address, key_file, connect_timeout=connect_timeout, pipeline=pipeline, insecure=insecure
        )
        self._caller = self._client._caller
        weakref.finalize(self, loop_thread.call, self._client._close, wait=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancels the client's open requests and disconnects. Later calls raise Unreachable."""
        loop_thread.call(self._client._close, wait=True)
        if self._caller.tracing:
            self._caller.tracing.block_until_finished()

    def run(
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
        """Submits a request, waits for it, and returns the last role's output.

        The output's tensors are on the CPU, and you may change and keep them. Ctrl-C cancels the request. To
        receive events, use `submit`.

        Args:
            inputs: The first roles' payload: a dict of tensors, arrays, numbers, strings and containers.
            params: Small settings, which every role sees as `job.params`.
            timeout: The request's deadline, in seconds from now. The default is the controller's
                `request_timeout`.
            request_id: An id that no active request has. The default is random.
            max_attempts: How many attempts the request has at each role. The default is the controller's.
            priority: A higher priority goes first at every role, but interrupts no running job.
            affinity: Any text, such as a conversation's id. Each role prefers the worker that last served the
                same text.
            worker: The only worker that may serve the request at that worker's role.

        Raises:
            RequestFailed: The request failed. The error's `kind` says why.
            RequestTimedOut: The deadline passed.
            RequestCancelled: The request was cancelled, or the client was closed.
            Overloaded: The controller has no room for the request now.
            DuplicateRequest: An active request has this `request_id`.
            PayloadError: A value cannot be sent, or is too large.
            Unreachable: The controller did not answer or admit the client, or `worker` is not registered.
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
        submission.note_blocking_wait()
        loop_thread.wait(self._client._start(submission))
        return submission.result()

    def submit(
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
    ) -> Request:
        """Submits a request, and returns a Request once the controller has accepted it.

        You may then overwrite the inputs' values. Read the request's `events()` and its `result()`.

        The arguments are those of `run`. `timeout` is the request's deadline in seconds, not a limit on this
        call. A request that is refused raises here, with Overloaded, DuplicateRequest, PayloadError or
        Unreachable.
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
        return Request(self, loop_thread.wait(self._client._start(submission)))

    def open(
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
    ) -> Request:
        """Submits a request whose input goes on arriving, and returns a Request once it is accepted.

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
        return Request(self, loop_thread.wait(self._client._start(submission)))

    def put(
        self,
        key: str,
        payload: Mapping[str, Any],
        *,
        ttl: float | None = None,
        copies: int = 2,
        cache: bool = False,
    ) -> int:
        """Replaces a key's value in the store, and returns the new version, an int that only grows.

        It returns once `copies` workers have the value. Subscribers are updated, but not waited for. A `put`
        that raises may still have taken effect.

        Args:
            key: The key, of up to 256 bytes as UTF-8.
            payload: A dict, such as a `state_dict`. You may overwrite its tensors once the call returns.
            ttl: Seconds after which the key is deleted, or None to keep it.
            copies: How many workers keep the value. If there are fewer workers, all do.
            cache: Ignore `copies` and keep one copy, which may be evicted when room is needed.

        Raises:
            Overloaded: A worker has no room for the value, or a limit is reached.
            TimeoutError: The call took longer than the controller's `request_timeout`.
            PayloadError: The payload cannot be sent.
            ConfigError: A role subscribes to the key, and you passed `cache` or this client has only
                `client.key`.
        """
        put = store.Put(key, payload, checked_keeping(ttl, copies, cache))
        return loop_thread.wait(self._client._put(put))

    def publish(self, key: str, payload: Mapping[str, Any], *, timeout: float | None = None) -> int:
        """Replaces a key's value, and returns the new version once every live subscriber has applied it.

        A request that is submitted afterwards never sees an older version. A `publish` that raises may still
        have taken effect.

        Args:
            key: A key that roles name in `subscribe`.
            payload: A dict, such as a `state_dict`. You may overwrite its tensors once the call returns.
            timeout: The most seconds to wait. The default is the controller's `request_timeout`.

        Raises:
            RequestFailed: A subscriber's `update` raised, or the value could not be moved to a worker.
            TimeoutError: `timeout` passed. The message names the workers that were late.
            Overloaded: A worker has no room for the value, or a limit is reached.
            ConfigError: The pipeline uses keys, and this client does not have the service key.
        """
        put = store.Put(key, payload, Keeping(), publishes=True, timeout=timeout)
        return loop_thread.wait(self._client._put(put))

    def get(self, key: str, *, timeout: float | None = 0) -> StoredValues | None:
        """Returns a key's value from the store, or None if it has no value within `timeout`.

        The value is a read-only mapping with a `version`. Its tensors are on the CPU, in the client's own
        memory.

        Args:
            key: The key.
            timeout: Seconds to wait for the key to have a value, or None for no limit.

        Raises:
            Lost: Every copy of the value is gone.
        """
        return loop_thread.wait(self._client.get(key, timeout=timeout))

    def delete(self, key: str) -> bool:
        """Deletes a key from the store, and returns whether it had a value.

        Subscribers keep the value that they have applied.
        """
        return loop_thread.wait(self._client.delete(key))

    def keys(self, prefix: str = "") -> list[str]:
        """Returns the store's keys that begin with `prefix`, sorted."""
        return loop_thread.wait(self._client.keys(prefix))

    def cancel(self, request_id: str) -> bool:
        """Cancels the request with this id, whichever client made it. Returns whether it was active."""
        return loop_thread.wait(self._client.cancel(request_id))

    @overload
    def status(self) -> dict[str, Any]: ...
    @overload
    def status(self, request_id: str) -> dict[str, Any] | None: ...
    def status(self, request_id: str | None = None) -> Any:
        """Returns the pipeline's status, or with `request_id` that request's, or None for an unknown id.

        The pipeline's status has its `requests`, `roles`, `workers` and `store`. A request's has its `state`,
        `roles`, `error` and `history`. docs/client.md lists every field.
        """
        if request_id is None:
            return loop_thread.wait(self._client.status())
        return loop_thread.wait(self._client.status(request_id))

    def trace(self, request_id: str) -> dict[str, Any] | None:
        """Returns where a request's time went, or None if the controller does not know the id.

        The dict is the request's `status`, plus its `jobs` with their timed `spans`. The controller remembers
        a finished request for up to 10 minutes. docs/client.md lists every field.
        """
        return loop_thread.wait(self._client.trace(request_id))

    def requests(
        self, *, active: bool = False, slowest: bool = False, failed: bool = False, limit: int = 20
    ) -> list[dict[str, Any]]:
        """Lists the requests that the controller remembers, newest first.

        Args:
            active: List only those that are not over, oldest first.
            slowest: List those that took longest first.
            failed: List only those that failed or timed out. With `active`, this raises ValueError.
            limit: The most requests to list. No more than 1,000 are listed.

        Returns:
            A dict for each, with `request_id`, `state`, `age_s`, `duration_s` and `error`.
        """
        return loop_thread.wait(
            self._client.requests(active=active, slowest=slowest, failed=failed, limit=limit)
        )

    def flush(self, timeout: float | None = None) -> list[str]:
        """Has every runner call its handler's `flush` or its `on_flush`, and returns the workers' names.

        Each runner flushes after the jobs that its worker already has. The store is not emptied.

        Args:
            timeout: The most seconds to wait for all runners, or None for no limit.

        Raises:
            RequestFailed: A runner's `flush` raised.
            TimeoutError: `timeout` passed.
        """
        return loop_thread.wait(self._client.flush(timeout))

    def drain(self, worker: str) -> None:
        """Gives the named worker no new work. It returns without waiting for the worker's jobs.

        The worker's state in `status` turns `drained` once it has finished them. If the pipeline uses keys,
        this needs the service key. An unknown worker raises Unreachable.
        """
        loop_thread.wait(self._client.drain(worker))

    def undrain(self, worker: str) -> None:
        """Gives a drained worker work again, as soon as it has runners.

        If the pipeline uses keys, this needs the service key. An unknown worker raises Unreachable.
        """
        loop_thread.wait(self._client.undrain(worker))

    def reload(
        self, role: str | None = None, *, in_place: bool = False, timeout: float | None = LOAD_TIMEOUT_S
    ) -> list[str]:
        """Loads the workers' code anew, switches new requests to it, and returns the workers' names.

        Requests that have begun finish on the old code. If the pipeline uses keys, this needs the service
        key. See docs/reloading.md.

        Args:
            role: The role to reload, or None for every role.
            in_place: Stop a worker's old runners before its new ones load, if two copies do not fit.
            timeout: The seconds that each worker may take to load, or None for no limit.

        Raises:
            ConfigError: A worker did not load, or a file changed meanwhile. The message says which code now
                runs.
        """
        return loop_thread.wait(self._client.reload(role, in_place=in_place, timeout=timeout))

    def scale(self, role: str, replicas: int, *, timeout: float | None = LOAD_TIMEOUT_S) -> list[str]:
        """Has `up` start or drain workers of a role, and returns the workers' names once that is done.

        If the pipeline uses keys, this needs the service key.

        Args:
            role: The role's name.
            replicas: How many workers the role should have, from 1 to 256.
            timeout: The most seconds to wait, or None for no limit.

        Raises:
            ConfigError: The pipeline was not started by `up`, or a new worker could not start.
            TimeoutError: Workers were still loading or draining after `timeout`.
        """
        return loop_thread.wait(self._client.scale(role, replicas, timeout=timeout))

    def violations(self) -> list[dict[str, Any]]:
        """Returns the last 1,000 cases of damage that the canary has found, oldest first.

        Each is a dict with a `kind`, `request_id` and `worker`. docs/canary.md lists every field.
        """
        return loop_thread.wait(self._client.violations())

    def _describe_keys(self, prefix: str) -> list[dict[str, Any]]:
        return loop_thread.wait(self._client._describe_keys(prefix))
