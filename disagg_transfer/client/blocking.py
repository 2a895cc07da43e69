"""The client for programs without an event loop: an AsyncClient on a thread of its own."""

import asyncio
import os
import threading
import weakref
from collections.abc import Coroutine, Iterator, Mapping
from typing import Any, Self, TypeVar, cast, overload

import uvloop

from disagg_transfer.arguments import checked_timeout
from disagg_transfer.client.asynchronous import AsyncClient, AsyncRequest
from disagg_transfer.client.events import Event, unpacked
from disagg_transfer.client.submission import Submission
from disagg_transfer.config import ControllerConfig

T = TypeVar("T")


class _LoopThread:
    def __init__(self) -> None:
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._run, name="disagg-client", daemon=True)
        self._pid = os.getpid()
        self._lock = threading.RLock()  # a signal handler may close the client
        self._stopped = False
        self._thread.start()

    def wait(self, coroutine: Coroutine[Any, Any, T]) -> T:
        if os.getpid() != self._pid:
            coroutine.close()
            raise RuntimeError("a Client does not survive a fork; make one in the child")
        with self._lock:
            future = None if self._stopped else asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        if future is None:
            return _without_loop(coroutine)
        try:
            return future.result()
        finally:
            future.cancel()  # after a KeyboardInterrupt

    def stop(self, client: AsyncClient) -> None:
        async def close() -> None:
            await client.close()
            if others := asyncio.all_tasks() - {asyncio.current_task()}:
                await asyncio.wait(others)
            self._loop.call_soon(self._loop.stop)

        if os.getpid() != self._pid:
            return
        if threading.current_thread() is self._thread:  # the collector found the client here
            asyncio.run_coroutine_threadsafe(close(), self._loop)
            return
        with self._lock:
            self._stopped = True
            asyncio.run_coroutine_threadsafe(close(), self._loop)
            self._thread.join()

    def _run(self) -> None:
        self._loop.run_forever()
        self._loop.close()


def _without_loop(coroutine: Coroutine[Any, Any, T]) -> T:
    """Once the client is closed nothing waits any more: each call has its answer, or raises."""
    try:
        coroutine.send(None)
    except StopIteration as returned:
        return cast(T, returned.value)
    raise AssertionError("a call on a closed client has to wait")


class Request:
    """A request that the controller has accepted."""

    def __init__(self, client: "Client", request: AsyncRequest) -> None:
        self._client, self._request = client, request
        self.request_id = request.request_id

    def result(self, timeout: float | None = None) -> dict[str, Any]:
        """The last role's output. After `timeout` it raises TimeoutError, and the request goes on."""
        submission, timeout = self._request._submission, checked_timeout(timeout)
        if not submission.over:
            self._client._wait(submission.until_over(timeout))
        return submission.result()

    def events(self, *, restarts: bool = False) -> Iterator[Event]:
        """What the handlers emit, each once, until the request is over. `result` tells how it ended.

        It raises Restarted if a role runs again and emits something else. `restarts` gives every attempt's.
        """
        while event := self._client._wait(self._request._submission.next_event(restarts)):
            yield unpacked(event)

    def cancel(self) -> bool:
        """False if it was over already."""
        return self._client._wait(self._request.cancel())


class Client:
    """Safe to share between threads. It connects on first use, and again whenever it has to."""

    def __init__(
        self,
        address: str = ControllerConfig.address,
        key_file: str | os.PathLike[str] | None = None,
        *,
        connect_timeout: float | None = 10.0,
    ) -> None:
        self._client = AsyncClient(address, key_file, connect_timeout=connect_timeout)
        thread = _LoopThread()
        self._wait = thread.wait
        self._stop = weakref.finalize(self, thread.stop, self._client)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancels the requests that are still open."""
        self._stop()

    def run(
        self,
        inputs: Mapping[str, Any],
        *,
        params: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        request_id: str | None = None,
        max_attempts: int | None = None,
    ) -> dict[str, Any]:
        """Submits a request, and returns the last role's output. `timeout` is the request's deadline."""
        submission = Submission(inputs, params, timeout, request_id, max_attempts, watch=False)
        self._wait(self._client._start(submission))
        return submission.result()

    def submit(
        self,
        inputs: Mapping[str, Any],
        *,
        params: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        request_id: str | None = None,
        max_attempts: int | None = None,
    ) -> Request:
        """Returns once the controller has accepted the request."""
        submission = Submission(inputs, params, timeout, request_id, max_attempts, watch=True)
        return Request(self, self._wait(self._client._start(submission)))

    def cancel(self, request_id: str) -> bool:
        """Cancels any client's request. False if none with that id is active."""
        return self._wait(self._client.cancel(request_id))

    @overload
    def status(self) -> dict[str, Any]: ...
    @overload
    def status(self, request_id: str) -> dict[str, Any] | None: ...
    def status(self, request_id: str | None = None) -> Any:
        """Of the whole pipeline, or of one request; None if that one is not known."""
        return self._wait(self._client.status() if request_id is None else self._client.status(request_id))

    def trace(self, request_id: str) -> dict[str, Any] | None:
        """Where a request's time went; None if it is not known."""
        return self._wait(self._client.trace(request_id))

    def flush(self, timeout: float | None = None) -> list[str]:
        """Returns the workers' names once every runner has flushed."""
        return self._wait(self._client.flush(timeout))

    def drain(self, worker: str) -> None:
        """Gives a worker no new work. It is `drained` once what it has is finished."""
        self._wait(self._client.drain(worker))

    def violations(self) -> list[dict[str, Any]]:
        """The canary's latest findings, oldest first."""
        return self._wait(self._client.violations())
