"""One request's turn at one role, as a handler sees it."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Self

from disagg_transfer.payload.markers import Route, Spread
from disagg_transfer.payload.small import unpack_value
from disagg_transfer.payload.values import Values
from disagg_transfer.runner.caches import Caches
from disagg_transfer.runner.connection import Connection
from disagg_transfer.runner.execution import Execution
from disagg_transfer.runner.leases import Leased
from disagg_transfer.runner.store import StoreMembers
from disagg_transfer.runner.stream_reader import StreamReader
from disagg_transfer.wire import local
from disagg_transfer.wire.arguments import checked_timeout

if TYPE_CHECKING:
    from disagg_transfer.cache.canary import Budget, CacheCanary


class Chunks:
    """The stream that a job reads, from `job.chunks()`. Iterate over it with `for` or `async for`.

    Each chunk is a read-only mapping like `job.inputs`. The loop waits for each chunk, and ends normally only
    if the writer finished. If the stream was cut, it raises RequestCancelled.
    """

    def __init__(self, reader: StreamReader, job: object) -> None:
        self._reader = reader
        self._job = job  # kept alive, since a job that is dropped fails

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> Values:
        chunk = self._reader.next()
        if chunk is None:
            raise StopIteration
        return chunk

    async def __anext__(self) -> Values:
        await self._reader.until_ready()
        chunk = self._reader.next()
        if chunk is None:
            raise StopAsyncIteration
        return chunk


class Job(StoreMembers):
    """One attempt at one request by one role. A handler is called with it, or `Runner.take` returns it.

    A handler ends its job by returning or raising. A program that calls `take` must end each job once, with
    `finish` or `fail`. A job that is garbage-collected while it is open fails its request.

    After a fault, a request may run again as another job, so side effects must be safe to repeat. A job also
    has the store's `put`, `get`, `delete`, `keys` and `publish`. See docs/handlers.md.
    """

    def __init__(
        self, connection: Connection, caches: Caches, offer: local.JobOffer, inputs: list[Leased]
    ) -> None:
        self.request_id = offer.request_id
        """The id of the job's request."""
        self.attempt = offer.attempt
        """Which attempt of this role the job is, counted from 1."""
        self.deadline = offer.deadline
        """When the request times out, on this process's `time.monotonic()`."""
        self.rank = connection.rank
        """This runner's rank in its worker, counted from 0."""
        self.ranks = connection.settings.ranks
        """How many ranks the worker has."""
        self.part = offer.part
        """The index of this job's part if its source returned a Spread, and otherwise None."""
        self._params = offer.params
        self._execution = Execution(connection, caches, offer, inputs, weakref.ref(self))

    def __repr__(self) -> str:
        return f"<Job of request {self.request_id!r}, attempt {self.attempt}>"

    @property
    def inputs(self) -> Mapping[str, Any]:
        """What the previous roles returned, or the client submitted, as one read-only mapping.

        Each value loads when you first read it, with torch tensors on the role's `device`. Large CPU tensors
        are copy-on-write views of shared memory. You may change or keep them, but even a small slice keeps
        the whole payload's memory in use, so copy what you cache.

        If two sources have the same key, the value is that of the source which comes after the other.

        Raises:
            PayloadError: On reading a key that has no single value: two unordered sources have it, or its
                source ran in parts or streams to this job. Read such a key from `sources`.
            DisaggError: On any read after the job has ended or called `release`. Values that you have already
                read stay valid.
        """
        return self._execution.inputs.merged()

    @property
    def sources(self) -> Mapping[str, Any]:
        """Each source's payload, by the name of its role. The client's is under "@client".

        A payload is a mapping like `inputs`. A source that ran in parts has a list of them, in order. A
        source that was skipped or gave this role nothing is missing. So is a stream's writer, until the job
        has read the stream to its end.
        """
        return self._execution.inputs.sources

    @cached_property
    def params(self) -> dict[str, Any]:
        """The request's small settings, which every role sees. It is empty if the client passed none."""
        params: dict[str, Any] = unpack_value(self._params) if self._params else {}
        return params

    @property
    def versions(self) -> Mapping[str, int | None]:
        """For each key that the role subscribes to, the version that this runner has applied.

        A version is None until the key has its first value. It does not change while the job is open.
        """
        return self._execution.connection.versions

    @property
    def cancelled(self) -> bool:
        """True once nobody wants the answer, as after a cancel or the deadline. Poll it in long work.

        It also turns true if the job must run again elsewhere. Several ranks may see it turn at different
        moments, so agree on it before you skip a collective.
        """
        return self._execution.poll_cancelled()

    @property
    def ended(self) -> bool:
        """Whether `finish` or `fail` has ended the job. If so, a handler's return value is ignored."""
        return self._execution.ended

    @property
    def state(self) -> dict[Any, Any]:
        """In a called role, a dict that all calls of one request share. In other roles, this job's own dict.

        Each rank has its own, and it is freed when the request ends. A call may find it empty after a fault,
        so keep in it only what can be computed again, such as a KV cache.
        """
        return self._execution.state

    def call(self, role: str, payload: Mapping[str, Any]) -> Values:
        """Runs one job of another role, and waits for its output. With several ranks, all must call this.

        Args:
            role: A role that this role names in `calls`.
            payload: The other job's `inputs`. It is rank 0's payload, with the Shards of all ranks.

        Returns:
            The other job's output, as a read-only mapping like `inputs`.

        Raises:
            RequestFailed: The other role raised, or was lost and has no attempt left.
            RequestCancelled: The request is over, or this job must run again.
            ConfigError: This role does not name `role` in its `calls`.
            PayloadError: The payload cannot be sent.
        """
        return self._execution.call(role, payload)

    async def call_async(self, role: str, payload: Mapping[str, Any]) -> Values:
        """Runs one job of another role, and returns its output as a mapping like `inputs`.

        This is `call` for an async handler, with the same arguments and errors. Cancelling the task that
        awaits it cancels the other role's job, but not the request.
        """
        return await self._execution.call_async(role, payload)

    def shard(
        self,
        key: str,
        dim: int,
        *,
        start: int | None = None,
        length: int | None = None,
        source: str | None = None,
    ) -> Any:
        """Returns this rank's part of an input. Only that part is copied to the GPU.

        Args:
            key: The input's key. If its value is a list, tuple or dict, every tensor in it is cut.
            dim: The dimension to cut. By default it is divided among the ranks as by `torch.tensor_split`.
            start: The index along `dim` at which this rank's part begins, instead of the default.
            length: The part's length along `dim`, instead of the default.
            source: The role whose payload has the key, if several sources have it.

        Raises:
            KeyError: There is no such input.
            PayloadError: `dim` or the part lies outside a tensor, or `source` gave no single payload.
        """
        return self._execution.inputs.holder(key, source).shard(key, dim, start=start, length=length)

    def load_pages(
        self,
        key: str,
        cache: Any,
        pages: Any,
        *,
        dim: int = 0,
        shard_dim: int | None = None,
        start: int | None = None,
        length: int | None = None,
        source: str | None = None,
    ) -> None:
        """Copies an input straight into chosen pages of a paged cache.

        Args:
            key: The input's key. Its value is a tensor, or a list, tuple or dict of them.
            cache: The tensors to write to, in the same structure as the input.
            pages: The distinct page numbers to fill, one for each page of the input, in order.
            dim: The dimension of the pages.
            shard_dim: If given, only this rank's part along this dimension is copied, as `shard` cuts it.
            start: With `shard_dim`, where this rank's part begins.
            length: With `shard_dim`, the length of this rank's part.
            source: The role whose payload has the key, if several sources have it.

        Raises:
            KeyError: There is no such input.
            PayloadError: The input and the cache do not match. No page has been written then.
        """
        inputs = self._execution.inputs.holder(key, source)
        inputs.load_pages(key, cache, pages, dim=dim, shard_dim=shard_dim, start=start, length=length)

    def watch_cache(
        self,
        cache: Any,
        *,
        page_tokens: int,
        dim: int = 0,
        token_dim: int | None = None,
        budget: "Budget" = ...,
    ) -> "CacheCanary":
        """Returns a canary that finds damaged pages and wrong block tables in the model's own KV cache.

        Each job gets the same canary for the same cache, as long as every job that watches any cache asks for
        this one. A job that uses a damaged page turns `cancelled` and runs again. CacheCanary says how to
        call the canary.

        Args:
            cache: A tensor or array, or a list, tuple or dict of them.
            page_tokens: How many tokens one page holds.
            dim: The dimension of the pages.
            token_dim: The dimension of a page's tokens. Needed if several have the length `page_tokens`.
            budget: The bytes that one step may read for its checks, or None to read them all. The default is
                1 MiB, or 64 MiB on a GPU. It is ignored if the cache is already being watched.

        Raises:
            ValueError: The cache does not have that layout.
        """
        execution = self._execution
        return execution.caches.watch(
            cache, execution.id, page_tokens=page_tokens, dim=dim, token_dim=token_dim, budget=budget
        )

    def release(self) -> None:
        """Gives up the inputs before the job ends, so that their memory can hold another payload.

        `inputs` and `sources` cannot be read afterwards. Tensors that you have already read stay valid, and
        the memory is freed once none of them views it.
        """
        self._execution.inputs.close()

    def emit(self, value: Any) -> None:
        """Sends the client an event, such as progress, without waiting for the client to read it.

        `value` is anything that a payload can hold, of up to 4 MiB. You may overwrite it afterwards. Only
        rank 0's events are sent, and a client that uses `run` receives none.

        Raises:
            PayloadError: The value cannot be sent, or this job is a part or answers a call.
            DisaggError: The job has already ended.
        """
        self._execution.emit(value)

    def stream(self, chunk: Any, *, timeout: float | None = None) -> None:
        """Sends a chunk to the roles that stream from this one, or from the last role to the client.

        It waits while a reader is more than its `stream_window` behind, or there is no room for the chunk. In
        an async handler that would block the event loop, so `yield` the chunk there. With several ranks, all
        must stream every chunk. If the job is cancelled, the chunk is dropped.

        Args:
            chunk: A dict, or from the last role any value that a payload can hold. You may overwrite its
                tensors once the call returns.
            timeout: The most seconds to wait, or None for no limit. If one rank passes it, all must.

        Raises:
            Overloaded: The chunk would have to wait longer than `timeout`. Nothing was sent.
            PayloadError: The chunk cannot be sent, or this job is a part or answers a call.
            ConfigError: The role has followers, but none of them streams from it.
        """
        self._execution.stream(chunk, timeout)

    def chunks(self) -> Chunks:
        """Returns an iterator over the stream that this role reads, for `for` or `async for`.

        It yields each chunk once and in order, as a read-only mapping like `inputs`. The loop ends normally
        only if the writer finished. With several ranks, all must read every chunk.

        Raises:
            RequestCancelled: From the loop, if the stream was cut. The request is over, or runs again.
            ConfigError: The role has no `stream_from`.
        """
        return Chunks(self._execution.open_reader(), self)

    def take_chunks(self, timeout: float | None = 0) -> list[Values]:
        """Returns the unread chunks that have arrived, for a loop that serves many jobs at once.

        The list is empty if no chunk came in time or the stream is over; `stream_ended` says which. With
        several ranks, the n-th call returns the same chunks on each.

        Args:
            timeout: Seconds to wait for the first chunk, or None for no limit.

        Raises:
            RequestCancelled: The stream was cut. The request is over, or runs again.
            ConfigError: The role has no `stream_from`.
        """
        return self._execution.open_reader().take(checked_timeout(timeout))

    @property
    def stream_ended(self) -> bool:
        """Whether the job has read its stream to the end. The writer's output is then in `sources`."""
        return self._execution.stream_ended

    def resume(self) -> list[Any]:
        """Returns the values of the events that the client already has from this role's earlier attempts.

        Continue after them, and do not send them again. The list is empty on a first attempt, and whenever
        continuing could give a wrong answer; start from the beginning then. See docs/graphs.md.

        Raises:
            DisaggError: The job has already sent an event. Call this before the first.
        """
        return self._execution.resume()

    def empty(self, shape: Sequence[int] | int, dtype: Any) -> Any:
        """Returns zeros that lie in the send pool, so that returning them whole costs no copy.

        It never waits. If the pool has no room, or the role has several ranks, you get ordinary zeros, which
        are copied like any output. You may keep the tensor: once the job has ended, a write changes only your
        copy. Its memory is not pinned, so do not copy a GPU's result into it.

        Args:
            shape: The tensor's shape.
            dtype: A torch dtype for a tensor, or a numpy dtype for an array.
        """
        return self._execution.empty(shape, dtype)

    def finish(self, output: Mapping[str, Any] | Route | Spread | None = None) -> None:
        """Ends the job, and hands its output to the next roles or to the client.

        It waits for room in the send pool. You may overwrite the output's tensors once it returns. If it
        raises, the job is still open, unless several ranks returned Shards. The output of a cancelled job is
        dropped.

        Args:
            output: A dict, a Route or a Spread. A rank other than 0 needs to pass only its Shards, or None if
                there are none. With Shards, the call waits for the other ranks.

        Raises:
            PayloadError: The output cannot be sent.
            DisaggError: The job has already ended.
        """
        self._execution.finish(self._execution.pack(output))

    def fail(self, error: BaseException | str, retry: bool = False) -> None:
        """Ends the job, and fails its request. The client gets RequestFailed.

        Args:
            error: An exception or a message. An InvalidRequest blames the caller.
            retry: Run the job again instead, if the request has attempts left at this role.

        Raises:
            DisaggError: The job has already ended.
        """
        self._execution.fail(error, retry=bool(retry))

    @property
    def _waiting_job(self) -> int:
        return self._execution.id

    def _store_access(self) -> tuple[Connection, Caches]:
        connection = self._execution.connection
        connection.refuse_forked()
        return connection, self._execution.caches


# The rest of this package reaches what lies behind a Job by these, so that Job has only its documented names.
execution_of: Callable[[Job], Execution] = attrgetter("_execution")


def find_execution(candidate: object) -> Execution | None:
    return execution_of(candidate) if isinstance(candidate, Job) else None


def has_read_params(job: Job) -> bool:
    return "params" in vars(job)
