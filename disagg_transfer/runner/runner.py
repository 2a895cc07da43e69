"""A program's handle on its daemon: jobs come in through it, and direct transfers go both ways."""

import contextlib
import faulthandler
import logging
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from disagg_transfer.config import values
from disagg_transfer.errors import ConfigError, Lost, RequestFailed, Unreachable
from disagg_transfer.payload.packer import Packer
from disagg_transfer.runner import staging
from disagg_transfer.runner.caches import Caches
from disagg_transfer.runner.connection import Connection
from disagg_transfer.runner.execution import failure_of
from disagg_transfer.runner.inbox import Taken
from disagg_transfer.runner.job import Job, find_execution
from disagg_transfer.runner.leases import Leased, Loading
from disagg_transfer.runner.locator import LOOK_EVERY_S, DaemonLocator
from disagg_transfer.runner.sources import Sources
from disagg_transfer.runner.store import OnUpdate, StoreMembers, apply_update
from disagg_transfer.system.current_job import CurrentJob, current_job
from disagg_transfer.system.limits import INLINE_BYTES
from disagg_transfer.system.process import LAST_WORDS_SIGNAL
from disagg_transfer.wire import local, unix
from disagg_transfer.wire.arguments import checked_count, checked_id, checked_timeout
from disagg_transfer.wire.common import SERVICE_VERSION, Failure, Message

if TYPE_CHECKING:
    from disagg_transfer.cache.canary import Budget, CacheCanary

log = logging.getLogger(__name__)


class Runner(StoreMembers):
    """The handle by which a program with its own loop takes jobs from a worker. Make one with `attach`.

        with Runner.attach("denoiser-0") as runner:
            for job in runner:
                job.finish(model(job.inputs))

    Only one thread at a time may call `take`. Any thread may call the other methods, or work on a job. A
    runner also has the store's `put`, `get`, `delete`, `keys` and `publish`. See docs/handlers.md.
    """

    # The subclasses that serve a role's handler set these.
    _serves_handler = False
    _is_async = False
    _groups_jobs = False

    def __init__(
        self,
        daemon: DaemonLocator,
        rank: int,
        timeout_s: float | None,
        on_flush: Callable[[], object] | None,
        on_update: OnUpdate | None,
    ) -> None:
        self._daemon = daemon
        self._attach_timeout_s = timeout_s
        self._on_flush = on_flush
        self._on_update = on_update
        self._attach = local.Attach(
            SERVICE_VERSION,
            rank,
            flushes=on_flush is not None,
            updates=on_update is not None,
            is_async=self._is_async,
            groups_jobs=self._groups_jobs,
            loaded_at=time.time(),
        )
        folder = os.environ.get("DISAGG_SOURCE_DIR")
        if folder and daemon.name == os.environ.get("DISAGG_NAME"):  # that daemon started this process
            timeout_s = None  # in a reload, the daemon answers once every role has loaded
            if not self._serves_handler:
                faulthandler.register(LAST_WORDS_SIGNAL, 2, chain=True)
                sources = Sources(folder)
                sources.fix_version(with_main=True)
                sources.take_over_imports()
        self._connection = daemon.connect(self._attach, timeout_s)
        self._caches = Caches(self._connection, find_execution)
        self._reattaching = threading.Lock()
        self._alone_since: float | None = None  # when it found that its daemon had died
        self.name = daemon.name
        """The worker's name."""
        self.rank = rank
        """This runner's rank in its worker, counted from 0."""
        self.ranks = self._connection.settings.ranks
        """How many ranks the worker has."""
        self.closed = False
        """True once the runner gets no more jobs: after `close`, a drain or a reload, or being detached."""

    @classmethod
    def attach(
        cls,
        name: str | None = None,
        rank: int | None = None,
        runtime_dir: str | os.PathLike[str] | None = None,
        *,
        pipeline: str | None = None,
        timeout: float | None = 60.0,
        on_flush: Callable[[], object] | None = None,
        on_update: OnUpdate | None = None,
    ) -> Self:
        """Connects to a worker's daemon on this host. Call it once the model is loaded.

        The worker is ready for jobs as soon as all its ranks have attached. A role's `command` needs to pass
        no names, since the worker sets the variables.

        Args:
            name: The worker's name. The default is the variable DISAGG_NAME.
            rank: This process's rank. The default is the variable RANK, or 0.
            runtime_dir: The worker's `--runtime-dir`. The default is DISAGG_RUNTIME_DIR, or
                /tmp/disagg-transfer-UID.
            pipeline: The pipeline's name, needed if two pipelines on this host have a worker of that name.
                The default is DISAGG_PIPELINE.
            timeout: Seconds to wait for the daemon, or None for no limit. It applies again if the daemon
                dies. A role's `command` waits without limit at its start.
            on_flush: `take` calls this for each flush. The flush fails if the program does not call `take`
                within the role's `hang_grace`.
            on_update: `take` calls `on_update(key, value)` for each new value of a key that the role
                subscribes to. The value's tensors are on the host. Required if the role has `subscribe`.

        Raises:
            Unreachable: No daemon answered within `timeout`, or this user may not attach.
            ConfigError: The name or rank is missing, invalid or ambiguous.
        """
        name = name or os.environ.get("DISAGG_NAME")
        pipeline = pipeline or os.environ.get("DISAGG_PIPELINE")
        if not name:
            raise ConfigError("pass the worker's name to Runner.attach, or set DISAGG_NAME")
        try:
            daemon = DaemonLocator(
                unix.runtime_folder(runtime_dir), pipeline and values.name(pipeline), values.worker_name(name)
            )
            rank = values.whole_number(0)(int(os.environ.get("RANK", 0)) if rank is None else rank)
        except ValueError as error:
            raise ConfigError(
                f"cannot attach to {name!r} as rank {rank or os.environ.get('RANK')}: {error}"
            ) from None
        return cls(daemon, rank, checked_timeout(timeout), on_flush, on_update)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Job]:
        """Yields jobs one at a time until the runner is `closed`, as it is after a drain or a reload."""
        while not self.closed:
            yield from self.take()

    def take(self, max_jobs: int = 1, timeout: float | None = None) -> list[Job]:
        """Returns the jobs that are ready, as soon as there is one. End each with `finish` or `fail`.

        At most the role's `concurrency` jobs are open at once. With several ranks, the n-th call returns the
        same jobs on each. `on_flush` and `on_update` run inside this call. It also ends the jobs whose
        `cancelled` you have read as true.

        Args:
            max_jobs: The most jobs to return.
            timeout: Seconds to wait for the first job, or None for no limit.

        Returns:
            The jobs, or an empty list after `timeout` or once the runner is `closed`.

        Raises:
            Unreachable: The daemon has detached this runner, or has died. A runner with one rank first waits
                for the next daemon, for up to the `timeout` of `attach`. Several ranks must all attach again.
        """
        checked_count(max_jobs, "max_jobs")
        deadline = _deadline(checked_timeout(timeout))
        while not self.closed:
            connection = self._attached(deadline)
            if connection is None:
                break
            taken = connection.take(max_jobs, _time_left_s(deadline))
            if taken is None:
                self._on_connection_over(connection)
            elif taken.batch.flush or taken.update:
                self._call_hooks(connection, taken)
            elif taken.batch.jobs:
                offers = taken.batch.jobs
                current_job.set(CurrentJob(offers[-1].job, threading.get_ident()))
                return [
                    Job(connection, self._caches, offer, inputs)
                    for offer, inputs in zip(offers, taken.inputs, strict=True)
                ]
            # An empty batch may answer an earlier take, which was interrupted. Then a lone rank asks again.
            elif self.ranks > 1 or _time_left_s(deadline) == 0:
                break
        return []

    def send(
        self, worker_name: str, key: str, payload: Mapping[str, Any], timeout: float | None = None
    ) -> None:
        """Sends a payload straight to another worker, outside any request. That worker calls `receive`.

        It returns once the other worker has checked its copy. docs/large-models.md lists every outcome.

        Args:
            worker_name: The worker to send to. Its role must not have a `handler`.
            key: The name under which the payload waits there, of up to 256 characters.
            payload: A dict, as a handler would return it.
            timeout: The most seconds to wait. The default is the controller's `request_timeout`.

        Raises:
            Unreachable: There is no such worker, or either daemon was lost.
            DuplicateRequest: An earlier payload still waits there under `key`.
            RequestTimedOut: `timeout` passed. The payload is withdrawn, so a retry may use its key.
            Overloaded: The send pool had no room within `timeout`, or a limit is reached.
            RequestCancelled: The other worker discarded the payload while it was arriving.
            ConfigError: The other worker's role has a `handler`.
        """
        worker_name = checked_id(worker_name, "worker_name")
        key = checked_id(key, "key")
        timeout = checked_timeout(timeout)
        deadline = _deadline(self._connection.settings.request_timeout_s if timeout is None else timeout)
        connection = self._attached_for_transfer(deadline)

        def time_left_s() -> float:
            return _time_left_s(deadline) or 0.0

        digests_of = self._caches.check_before_send if self._caches.canaries else None
        packer = Packer(payload, for_pool=True, digests_of=digests_of)
        stamp = secrets.randbits(62)
        checksum = connection.settings.checksum
        size = packer.lay_out()
        if size <= INLINE_BYTES:
            output = staging.inline_output(packer, stamp, checksum)
        else:
            leased = connection.call(
                lambda call: local.Reserve(call, [size], timeout_s=time_left_s()), time_left_s()
            ).leased
            assert leased
            output = staging.slot_output(packer, stamp, checksum, [leased])
        connection.call(lambda call: local.Send(call, worker_name, key, output, time_left_s()), time_left_s())

    def receive(self, key: str, timeout: float | None = None) -> dict[str, Any]:
        """Waits for the payload that another worker sends to this one under `key`, and returns it.

        The first rank that asks gets it. Its large CPU tensors are views of the receive pool, and keep their
        room there for as long as you keep them.

        Args:
            key: The key that the sender passed to `send`.
            timeout: The most seconds to wait, or None for no limit.

        Raises:
            TimeoutError: No payload came in time. One that comes later waits for the next `receive`.
            Lost: The payload had arrived, but was damaged, lost with a daemon, or not claimed within
                `unclaimed_timeout`.
            Unreachable: This worker's daemon died during the call, or was not back in time. Call again.
        """
        key = checked_id(key, "key")
        deadline = _deadline(checked_timeout(timeout))
        connection = self._attached_for_transfer(deadline)

        def load(leased: Leased) -> dict[str, Any]:
            try:
                connection.check(leased)
            except RequestFailed as error:
                raise Lost(f"the payload with the key {key!r} is lost: it was damaged ({error})") from None
            loading = Loading(connection.settings.device)
            with contextlib.closing(leased.to_read().values(loading)) as payload:
                return dict(payload)

        payload = connection.claim(key, _time_left_s(deadline), load)
        if payload is None:
            raise TimeoutError(f"no payload with the key {key!r} came in time")
        return payload

    def discard(self, key: str) -> bool:
        """Drops the payload that waits on this worker under `key`, or is still arriving there.

        Returns whether there was such a payload. If it was still arriving, its `send` raises
        RequestCancelled.
        """
        key = checked_id(key, "key")
        connection = self._attached_for_transfer(_deadline(self._attach_timeout_s))
        timeout_s = connection.settings.request_timeout_s
        return connection.call(lambda call: local.Discard(call, key), timeout_s).answer.discarded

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

        The cache is watched for as long as you keep the canary. A job that uses a damaged page turns
        `cancelled` and runs again. CacheCanary says how to call the canary.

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
        return self._caches.watch(
            cache, None, page_tokens=page_tokens, dim=dim, token_dim=token_dim, budget=budget
        )

    def close(self) -> None:
        """Detaches from the worker. Jobs that are still open run again elsewhere.

        Tensors from earlier jobs stay valid. Another thread or a signal handler may call this.
        """
        if not self.closed:
            self.closed = True
            self._connection.leave()

    def _store_access(self) -> tuple[Connection, Caches]:
        return self._attached_for_transfer(_deadline(self._attach_timeout_s)), self._caches

    def _call_hooks(self, connection: Connection, taken: Taken) -> None:
        if taken.batch.flush:
            self._call_hook(connection, "flush", self._on_flush, local.Flushed)
        if taken.update:
            assert self._on_update
            update = partial(apply_update, connection, taken, self._on_update)
            self._call_hook(connection, "update", update, local.Updated)

    def _call_hook(
        self,
        connection: Connection,
        name: str,
        hook: Callable[[], object] | None,
        answer: Callable[[Failure | None], Message],
    ) -> None:
        failure = None
        try:
            if hook:
                hook()
        except BaseException as error:
            failure = failure_of(error)
            # A program that owns its loop must get its own interruptions and exits.
            if not isinstance(error, Exception) and not self._serves_handler:
                raise
            log.exception("%s failed", name)
        finally:
            connection.link.send(answer(failure))

    def _on_connection_over(self, connection: Connection) -> None:
        if self._outlives(connection):
            return
        was_closed = self.closed
        self.closed = True
        farewell = connection.inbox.farewell
        is_drained = farewell is not None and not farewell.reason
        if not was_closed and not is_drained:
            raise Unreachable(f"worker {self.name} detached this runner: {connection.why_over}")

    def _outlives(self, connection: Connection) -> bool:
        """Whether its daemon has died, and this runner carries on with the next."""
        has_died = connection.inbox.over and connection.inbox.farewell is None
        # Several ranks could not agree on which `take` is the first from a new daemon.
        return has_died and self.ranks == 1 and not self._serves_handler

    def _attached(self, deadline: float | None) -> Connection | None:
        """The connection to use. None if the daemon has died, and the next is not there by `deadline`."""
        self._connection.refuse_forked()
        while self._outlives(self._connection) and not self._try_to_attach_again():
            if self.closed or _time_left_s(deadline) == 0:
                return None
            time.sleep(LOOK_EVERY_S)
        return self._connection

    def _attached_for_transfer(self, deadline: float | None) -> Connection:
        self._connection.refuse_forked()
        self._connection.receiver.catch_up()
        if connection := self._attached(deadline):
            return connection
        raise Unreachable(f"the daemon of worker {self.name} has gone")

    def _try_to_attach_again(self) -> bool:
        with self._reattaching:
            if not self._outlives(self._connection):
                return True
            if self._alone_since is None:
                log.warning("the daemon of worker %s has gone; waiting for the next", self.name)
                self._alone_since = time.monotonic()
            if connection := self._daemon.try_to_connect(self._attach, time.monotonic()):
                self._caches.move_to(connection)
                connection.versions = self._connection.versions
                self._connection = connection
                self._alone_since = None
                if self.closed:  # another thread has closed it meanwhile
                    connection.leave()
                return True
            timeout_s = self._attach_timeout_s
            if timeout_s is not None and time.monotonic() > self._alone_since + timeout_s:
                self.closed = True
                raise self._daemon.absence(timeout_s)
            return False


def _deadline(timeout_s: float | None) -> float | None:
    return None if timeout_s is None else time.monotonic() + timeout_s


def _time_left_s(deadline: float | None) -> float | None:
    return None if deadline is None else max(deadline - time.monotonic(), 0.0)
