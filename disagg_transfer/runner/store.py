"""The store's members, which a Runner and each of its jobs have alike."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from disagg_transfer.errors import PayloadError, RequestFailed, RequestTimedOut
from disagg_transfer.payload import gpu
from disagg_transfer.payload.packer import Packer
from disagg_transfer.payload.values import StoredValues
from disagg_transfer.runner import staging
from disagg_transfer.runner.caches import Caches
from disagg_transfer.runner.connection import Connection, Question
from disagg_transfer.runner.inbox import Reply, Taken
from disagg_transfer.runner.leases import Leased
from disagg_transfer.system.limits import INLINE_BYTES
from disagg_transfer.wire import local
from disagg_transfer.wire.arguments import (
    checked_keeping,
    checked_key,
    checked_prefix,
    checked_timeout,
    checked_wait,
)
from disagg_transfer.wire.common import Keeping

_STAMP = 0  # the same in every version, so that it is no part of a patch
_TRIES = 3

OnUpdate = Callable[[str, StoredValues], object]


class StoreMembers(ABC):
    """The methods by which a Job or a Runner uses the store. They block the thread. See docs/store.md."""

    @abstractmethod
    def _store_access(self) -> tuple[Connection, Caches]: ...

    @property
    def _waiting_job(self) -> int:
        """The job whose cancel ends a wait for a key."""
        return 0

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
            payload: A dict, such as a `state_dict`. You may overwrite its tensors once the call returns. If
                it has Shards, every rank must make the call.
            ttl: Seconds after which the key is deleted, or None to keep it.
            copies: How many workers keep the value. If there are fewer workers, all do.
            cache: Ignore `copies` and keep one copy, which may be evicted when room is needed.

        Raises:
            Overloaded: A worker has no room for the value, or a limit is reached.
            TimeoutError: The call took longer than the controller's `request_timeout`.
            PayloadError: The payload cannot be sent.
        """
        keeping = checked_keeping(ttl, copies, cache)
        return _Put(*self._store_access(), checked_key(key), None).run(payload, keeping, publishes=False)

    def publish(self, key: str, payload: Mapping[str, Any], *, timeout: float | None = None) -> int:
        """Replaces a key's value, and returns the new version once every live subscriber has applied it.

        A request that is submitted afterwards never sees an older version. A `publish` that raises may still
        have taken effect.

        Args:
            key: A key that other roles name in `subscribe`.
            payload: A dict, such as a `state_dict`. If it has Shards, every rank must make the call.
            timeout: The most seconds to wait. The default is the controller's `request_timeout`.

        Raises:
            RequestFailed: A subscriber's `update` raised, or the value could not be moved to a worker.
            TimeoutError: `timeout` passed. The message names the workers that were late.
            Overloaded: A worker has no room for the value, or a limit is reached.
            ConfigError: This role subscribes to the key, and would wait for itself. Use `put`.
        """
        put = _Put(*self._store_access(), checked_key(key), checked_timeout(timeout))
        return put.run(payload, Keeping(), publishes=True)

    def get(self, key: str, *, timeout: float | None = 0) -> StoredValues | None:
        """Returns a key's value from the store, or None if it has no value within `timeout`.

        The value is a read-only mapping like `job.inputs`, and has a `version`. Its torch tensors are on the
        role's `device`. CPU tensors are copy-on-write views of the worker's copy, and keep that copy's memory
        in use for as long as you keep them.

        In an async handler, write `await asyncio.to_thread(job.get, key)`.

        Args:
            key: The key.
            timeout: Seconds to wait for the key to have a value, or None for no limit.

        Raises:
            Lost: Every copy of the value is gone.
            Overloaded: This worker has no room for the value.
            RequestCancelled: The job was cancelled while its `get` waited.
        """
        key = checked_key(key)
        wait_s = checked_wait(timeout)
        connection, _ = self._store_access()
        timeout_s = wait_s + connection.settings.request_timeout_s
        question = partial(local.StoreGet, key=key, wait_s=wait_s, timeout_s=timeout_s)
        tries_left = _TRIES
        while True:
            reply = _ask(connection, question, timeout_s, self._waiting_job if wait_s else 0)
            if reply.leased is None:
                return None
            try:
                connection.check(reply.leased)
            except RequestFailed:  # its daemon checks its own copy now, and replaces a damaged one
                tries_left -= 1
                if not tries_left:
                    raise
            else:
                return stored_values(connection, reply.leased, reply.answer.value, connection.settings.device)

    def delete(self, key: str) -> bool:
        """Deletes a key from the store, and returns whether it had a value.

        Subscribers keep the value that they have applied.
        """
        key = checked_key(key)
        connection, _ = self._store_access()
        timeout_s = connection.settings.request_timeout_s
        return bool(
            _ask(connection, lambda call: local.StoreDelete(call, key, timeout_s), timeout_s).answer.value
        )

    def keys(self, prefix: str = "") -> list[str]:
        """Returns the store's keys that begin with `prefix`, sorted."""
        prefix = checked_prefix(prefix)
        connection, _ = self._store_access()
        timeout_s = connection.settings.request_timeout_s
        return list(
            _ask(connection, lambda call: local.StoreKeys(call, prefix, timeout_s), timeout_s).answer.value
        )


def apply_update(connection: Connection, taken: Taken, on_update: OnUpdate) -> None:
    """The tensors are on the host, since a GPU seldom has room for a second copy of its weights."""
    update = taken.batch.update
    assert update and taken.update
    values = stored_values(connection, taken.update, update.version, "cpu")
    taken.update = None  # or its memory would be held until the next batch
    on_update(update.key, values)
    gpu.wait_for_caller()  # the next job may use another stream
    connection.on_applied(update)


def stored_values(connection: Connection, leased: Leased, version: int, device: str) -> StoredValues:
    buffers = leased.to_read()
    return StoredValues(
        buffers.private,
        version,
        device=device,
        pinned_parts=buffers.pinned,
        rank=connection.rank,
        ranks=connection.settings.ranks,
    )


class _Put:
    """Writes a value straight into its daemon's store, where it is the first copy."""

    def __init__(self, connection: Connection, caches: Caches, key: str, timeout_s: float | None) -> None:
        self._connection = connection
        self._caches = caches
        self._key = key
        patience_s = connection.settings.request_timeout_s if timeout_s is None else timeout_s
        self._deadline = time.monotonic() + patience_s

    def run(self, payload: Mapping[str, Any], keeping: Keeping, *, publishes: bool) -> int:
        if not isinstance(payload, Mapping):
            raise PayloadError(f"the payload must be a dict, not {type(payload).__name__}")
        connection = self._connection
        digests_of = self._caches.check_before_send if self._caches.canaries else None
        pack = partial(Packer, payload, digests_of=digests_of, tied=True)
        packer = pack()
        all_ranks = bool(packer.pieces) and connection.settings.ranks > 1
        if all_ranks:
            if connection.rank > 0:
                packer = pack(shards_only=True)
            gathered = self._ask(lambda call: local.Gather(call, self._key, packer.pieces, self._left_s))
            size = packer.lay_out(gathered.answer.pieces, connection.rank)
        else:
            size = packer.lay_out()
        if size <= INLINE_BYTES and not all_ranks:
            output = staging.inline_output(packer, _STAMP, "full")
        else:
            size = max(size, 1)  # a rank's Shards may all be empty
            leased = self._ask(
                lambda call: local.Allocate(call, self._key, size, self._left_s, all_ranks)
            ).leased
            assert leased
            output = staging.slot_output(packer, _STAMP, None if all_ranks else "full", [leased])
        reply = self._ask(
            lambda call: local.StorePut(call, self._key, output, keeping, publishes, self._left_s, all_ranks)
        )
        return int(reply.answer.value)

    @property
    def _left_s(self) -> float:
        return max(self._deadline - time.monotonic(), 0.0)

    def _ask(self, question: Question) -> Reply:
        return _ask(self._connection, question, self._left_s)


def _ask(connection: Connection, question: Question, timeout_s: float, for_job: int = 0) -> Reply:
    try:
        return connection.call(question, timeout_s, for_job=for_job)
    except RequestTimedOut as error:  # no request's deadline has passed
        raise TimeoutError(str(error)) from None
