"""One request's turn at one role, as a handler sees it."""

import traceback
from collections.abc import Mapping, Sequence
from functools import cached_property
from time import perf_counter
from typing import Any

from disagg_transfer.errors import DisaggError, Overloaded, PayloadError, RequestCancelled, Unreachable
from disagg_transfer.limits import ID_CHARACTERS, INLINE_BYTES
from disagg_transfer.payload import (
    Packer,
    Values,
    aligned,
    gpu,
    ordinary_zeros,
    pack_value,
    size_of,
    unpack_value,
    view_as,
)
from disagg_transfer.runner import staging
from disagg_transfer.runner.connection import CANCELLED, Connection
from disagg_transfer.runner.mappings import Leased, Parts
from disagg_transfer.runner.slot_view import SlotView
from disagg_transfer.wire import local
from disagg_transfer.wire.common import Failure, Message, sendable

_DROPPED = Failure("failed", "the runner dropped the job without calling finish or fail", kind="handler")


def failure_of(error: BaseException | str) -> Failure:
    if not isinstance(error, BaseException):
        return Failure("failed", sendable(str(error)), kind="handler")
    described = traceback.TracebackException.from_exception(error)  # survives a broken __str__
    return Failure(
        "failed",
        sendable(str(described)),
        kind="handler",
        error_type=sendable(type(error).__name__, ID_CHARACTERS),
        traceback=sendable("".join(described.format())),
    )


class Job:
    """Made by `Runner.take`. Each must be ended once, with `finish` or `fail`."""

    def __init__(self, connection: Connection, offer: local.JobOffer, inputs: Leased) -> None:
        self._connection, self._id, self._params = connection, offer.job, offer.params
        self._parts: Parts | None = None
        self._values: Values | None = None
        self._take_follows = False  # then its end can share that message
        self._empties: list[tuple[Leased, SlotView]] = []
        self._ended = self._cancelled = False
        self._no_room: str | None = None  # why the daemon refused its output: not the handler's fault
        self._began = perf_counter()
        self.request_id = offer.request_id
        self.attempt = offer.attempt
        self.deadline = offer.deadline
        self.rank = connection.rank
        self.ranks = connection.settings.ranks
        self._parts = inputs.to_read()  # now, so that a fork finds them whether or not they have been read
        self._open_s = 0.0

    def __repr__(self) -> str:
        return f"<Job of request {self.request_id!r}, attempt {self.attempt}>"

    @property
    def inputs(self) -> Mapping[str, Any]:
        """The previous role's output, or what the client submitted. Values load on first access."""
        return self._open_inputs()

    @cached_property
    def params(self) -> dict[str, Any]:
        """The request's small settings, which every role sees."""
        params: dict[str, Any] = unpack_value(self._params) if self._params else {}
        return params

    @property
    def cancelled(self) -> bool:
        """True once nobody wants the answer."""
        if not self._cancelled and not self._ended:
            self._connection.refuse_forked()
            self._connection.catch_up()
            if self._is_unwanted():
                self._connection.noticed_cancels.add(self._id)
        return self._cancelled

    @property
    def ended(self) -> bool:
        """Whether `finish` or `fail` has ended it."""
        return self._ended

    def shard(self, key: str, dim: int, *, start: int | None = None, length: int | None = None) -> Any:
        """This rank's part of an input, or of each tensor under it; by default as `tensor_split` cuts."""
        return self._open_inputs().shard(key, dim, start=start, length=length)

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
    ) -> None:
        """Copies an input into `pages` of a cache with the same structure; with `shard_dim`, a shard."""
        inputs = self._open_inputs()
        inputs.load_pages(key, cache, pages, dim=dim, shard_dim=shard_dim, start=start, length=length)

    def release(self) -> None:
        """Gives the inputs up early. Their slot is free once no tensor that views it is left."""
        self._parts = None
        if self._values is not None:
            self._values.close()

    def emit(self, value: Any) -> None:
        """Sends the client an event. Only rank 0's count."""
        if self._may_go_on() and self.rank == 0:
            self._connection.outlet.send(local.Emit(self._id, pack_value(value, "the emitted value")))

    def empty(self, shape: Sequence[int] | int, dtype: Any) -> Any:
        """Zeros that cost no copy to return, unless the send pool has no room for them now."""
        size, slot, device = size_of(shape, dtype), None, self._connection.pool_device
        # In GPU memory nothing could stop a later write from reaching the slot.
        if self._may_go_on() and size > INLINE_BYTES and self.ranks == 1 and device == "cpu":
            slot = self._reserve_empty(aligned(size))
        if slot is None:
            return ordinary_zeros(shape, dtype, device)
        view = slot.to_hand_out()
        self._empties.append((slot, view))
        return view_as(view.data, shape, dtype)

    def finish(self, output: Mapping[str, Any] | None = None) -> None:
        """Hands on the output, which may be overwritten afterwards. Ranks above 0 need pass only Shards."""
        began, message, slots = perf_counter(), local.Finish(self._id), list[Leased]()
        if self._may_go_on():
            try:
                message.output = self._stage(output, slots)
            except (RequestCancelled, Unreachable):
                self._cancelled = True
        if self._cancelled:
            self._end(local.Fail(self._id, CANCELLED))
            return
        message.load_s = self._open_s + (0.0 if self._values is None else self._values.load_s)
        message.compute_s = max(began - self._began - message.load_s, 0.0)
        message.stage_s = perf_counter() - began
        self._end(message, can_wait=self._take_follows and not slots)

    def fail(self, error: BaseException | str, retry: bool = False) -> None:
        """Fails the request, or with `retry` has the job run again while attempts are left."""
        wanted, failure = self._may_go_on(), failure_of(error)
        if failure.message == self._no_room:
            failure.kind = "transfer"
        if gpu.context_is_broken():
            self._connection.outlet.send(local.Fail(self._id, failure, broken=True))
        self._end(local.Fail(self._id, failure if wanted else CANCELLED, bool(retry)))

    def __del__(self) -> None:
        if (cancelled := self._connection.open_jobs.pop(self._id, None)) is not None:
            failure = CANCELLED if cancelled else _DROPPED
            self._connection.outlet.send_reentrant(local.Fail(self._id, failure))
        if not self._ended:
            self.release()

    def _open_inputs(self) -> Values:
        if self._values is None:
            if self._parts is None:
                raise DisaggError("these inputs are gone: their job has ended or released them")
            began = perf_counter()
            self._values = self._parts.values(self._connection.settings.device, self.rank, self.ranks)
            self._parts = None
            self._open_s = perf_counter() - began
        return self._values

    def _is_unwanted(self) -> bool:
        connection = self._connection
        self._cancelled = self._cancelled or connection.over or connection.open_jobs.get(self._id, True)
        return self._cancelled

    def _may_go_on(self) -> bool:
        self._connection.refuse_forked()
        if self._ended and not self._cancelled:
            raise DisaggError(f"the job of request {self.request_id!r} has ended already")
        return not self._is_unwanted()

    def _reserve_empty(self, size: int) -> Leased | None:
        try:
            return self._connection.call(lambda call: local.Reserve(call, size, self._id, wait=False))[1]
        except (RequestCancelled, Unreachable):
            self._cancelled = True
            return None

    def _reserve_output(self, size: int, all_ranks: bool = False) -> Leased:
        try:
            _, slot = self._connection.call(
                lambda call: local.Reserve(call, size, self._id, all_ranks=all_ranks)
            )
        except (PayloadError, Overloaded) as refusal:
            self._no_room = str(refusal)
            raise
        assert slot
        return slot

    def _stage(self, values: Mapping[str, Any] | None, slots: list[Leased]) -> local.Output | None:
        """Adds the slots that it writes to `slots`."""
        if values is None and self.rank == 0:
            raise PayloadError("the output must be a dict, and is None; is a `return` missing?")
        empties, ranges = [], []
        for slot, view in self._empties:
            if view.writes_through:
                empties.append(slot)
                ranges.append((view.address, len(view.data)))
        packer = Packer(values, empties=ranges, shards_only=self.rank > 0)
        if packer.pieces and self.ranks > 1:
            return self._stage_with_other_ranks(packer, slots)
        if self.rank > 0:
            return None
        size, checksum = packer.lay_out(), self._connection.settings.checksum
        if staging.is_inline(packer, size):
            return staging.inline_output(packer, self._id, checksum)
        slot = self._reserve_output(size)
        slots += [*(empties[index] for index in packer.adopted), slot]
        return staging.slot_output(packer, self._id, checksum, slots)

    def _stage_with_other_ranks(self, packer: Packer, slots: list[Leased]) -> local.Output | None:
        connection = self._connection
        answer, _ = connection.call(lambda call: local.Pieces(call, self._id, packer.pieces))
        try:
            if not answer.pieces[0]:
                raise PayloadError(f"rank {self.rank} returned Shards, and rank 0 did not")
            size = packer.lay_out(answer.pieces, self.rank)
            slot = self._reserve_output(size, all_ranks=True)
            slots.append(slot)
            output = staging.slot_output(packer, self._id, None, slots)
        except (RequestCancelled, Unreachable):
            raise
        except BaseException as error:
            # The other ranks cannot be asked a second time, and this one's part of the slot is unwritten.
            self.fail(error, retry=isinstance(error, Overloaded))
            self._cancelled = True
            raise
        return output if self.rank == 0 else None

    def _end(self, message: Message, can_wait: bool = False) -> None:
        self._ended = True
        outlet = self._connection.outlet
        for _, view in self._empties:
            view.stop_writing_through()
        if self._connection.open_jobs.pop(self._id, None) is not None:
            outlet.post(message)
        try:
            self.release()
            self._empties = []
        finally:
            if not can_wait:
                outlet.flush()
