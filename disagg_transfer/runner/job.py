"""One request's turn at one role, as a handler sees it."""

import traceback
from collections.abc import Mapping, Sequence
from functools import cached_property
from time import perf_counter
from typing import Any

import msgspec

from disagg_transfer.config.graph import Graph
from disagg_transfer.errors import DisaggError, Overloaded, PayloadError, RequestCancelled, Unreachable
from disagg_transfer.limits import ID_CHARACTERS, INLINE_BYTES
from disagg_transfer.payload import (
    Packer,
    aligned,
    gpu,
    ordinary_zeros,
    pack_value,
    size_of,
    unpack_value,
    view_as,
)
from disagg_transfer.payload.markers import Route, Spread
from disagg_transfer.runner import staging
from disagg_transfer.runner.connection import CANCELLED, Connection
from disagg_transfer.runner.inputs import Inputs
from disagg_transfer.runner.mappings import Leased
from disagg_transfer.runner.slot_view import SlotView
from disagg_transfer.wire import local
from disagg_transfer.wire.common import Failure, Message, sendable

_NO_INPUTS = Inputs([], Graph([]), ("cpu", 0, 1))  # for `__del__`, if mapping them fails
_decode_pieces = msgspec.msgpack.Decoder(dict[str, bytes]).decode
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

    def __init__(self, connection: Connection, offer: local.JobOffer, inputs: list[Leased]) -> None:
        self._connection, self._id, self._params = connection, offer.job, offer.params
        self._inputs, self._inline_bytes = _NO_INPUTS, INLINE_BYTES // offer.parts  # for all parts together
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
        self.part = offer.part
        self._inputs = Inputs(inputs, connection.graph, (connection.settings.device, self.rank, self.ranks))

    def __repr__(self) -> str:
        return f"<Job of request {self.request_id!r}, attempt {self.attempt}>"

    @property
    def inputs(self) -> Mapping[str, Any]:
        """The keys of all its sources' payloads. Values load on first access."""
        return self._inputs.merged()

    @property
    def sources(self) -> Mapping[str, Any]:
        """The payload of each source that gave one, or a list of them if it ran in parts."""
        return self._inputs.sources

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

    def shard(
        self,
        key: str,
        dim: int,
        *,
        start: int | None = None,
        length: int | None = None,
        source: str | None = None,
    ) -> Any:
        """This rank's part of an input, or of each tensor under it; by default as `tensor_split` cuts."""
        return self._inputs.holder(key, source).shard(key, dim, start=start, length=length)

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
        """Copies an input into `pages` of a cache with the same structure; with `shard_dim`, a shard."""
        inputs = self._inputs.holder(key, source)
        inputs.load_pages(key, cache, pages, dim=dim, shard_dim=shard_dim, start=start, length=length)

    def release(self) -> None:
        """Gives the inputs up early. Their slot is free once no tensor that views it is left."""
        self._inputs.close()

    def emit(self, value: Any) -> None:
        """Sends the client an event. Only rank 0's count."""
        if self.part is not None:
            raise PayloadError(
                f"role {self._connection.role} runs in parts here, so it cannot emit; return the value"
            )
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

    def finish(self, output: Mapping[str, Any] | Route | Spread | None = None) -> None:
        """Hands on the output, which may be overwritten afterwards. Ranks above 0 need pass only Shards."""
        began, message, slots = perf_counter(), local.Finish(self._id), list[Leased]()
        if self._may_go_on():
            try:
                self._stage(output, message, slots)
            except (RequestCancelled, Unreachable):
                self._cancelled = True
        if self._cancelled:
            self._end(local.Fail(self._id, CANCELLED))
            return
        message.load_s = self._inputs.load_s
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
            return self._connection.call(lambda call: local.Reserve(call, [size], self._id, wait=False))[1]
        except (RequestCancelled, Unreachable):
            self._cancelled = True
            return None

    def _reserve_output(self, sizes: list[int], all_ranks: bool = False) -> Leased:
        try:
            _, slot = self._connection.call(
                lambda call: local.Reserve(call, sizes, self._id, all_ranks=all_ranks)
            )
        except (PayloadError, Overloaded) as refusal:
            self._no_room = str(refusal)
            raise
        assert slot
        return slot

    def _stage(self, output: Any, message: local.Finish, slots: list[Leased]) -> None:
        """Fills in the message, and adds the slots that it writes to `slots`."""
        if output is None and self.rank == 0:
            raise PayloadError("the output must be a dict, and is None; is a `return` missing?")
        connection = self._connection
        payloads, message.portions = connection.router.split(output, self.part)
        empties, ranges = [], []
        if self._empties and len(payloads) == 1:  # one payload could spoil another's
            for slot, view in self._empties:
                if view.writes_through:
                    empties.append(slot)
                    ranges.append((view.address, len(view.data)))
        packers = {}
        for name in payloads:
            packers[name] = Packer(payloads[name], empties=ranges, shards_only=self.rank > 0, root=name)
        if self.ranks > 1 and any(packer.pieces for packer in packers.values()):
            self._stage_with_other_ranks(packers, message, slots)
        elif self.rank == 0:
            checksum, room, large = connection.settings.checksum, self._inline_bytes, []
            stamp = self._id
            for packer in packers.values():
                if (size := packer.lay_out()) <= room and not packer.adopted:
                    message.outputs.append(staging.inline_output(packer, stamp, checksum))
                    room -= size
                else:
                    large.append((stamp, packer, size))
                stamp += 1
            if large:
                slot = self._reserve_output([size for _, _, size in large])
                slots += [*(empties[index] for _, packer, _ in large for index in packer.adopted), slot]
                for place, (stamp, packer, _) in enumerate(large):
                    written = staging.slot_output(packer, stamp, checksum, slots, place)
                    message.outputs.insert(stamp - self._id, written)

    def _stage_with_other_ranks(
        self, packers: dict[str, Packer], message: local.Finish, slots: list[Leased]
    ) -> None:
        own = msgspec.msgpack.encode({name: packer.pieces for name, packer in packers.items()})
        answer, _ = self._connection.call(lambda call: local.Pieces(call, self._id, own))
        try:
            by_rank = [_decode_pieces(pieces) if pieces else {} for pieces in answer.pieces]
            for rank, pieces in enumerate(by_rank):
                if name := next((name for name in pieces if pieces[name] and not by_rank[0].get(name)), None):
                    raise PayloadError(f"{name}: rank {rank} returned Shards, and rank 0 did not")
            written = {place: name for place, name in enumerate(by_rank[0]) if name in packers}
            sizes = [
                packers[name].lay_out([pieces.get(name, b"") for pieces in by_rank], self.rank)
                for name in written.values()
            ]
            slots.append(self._reserve_output(sizes, all_ranks=True))
            for place, name in written.items():
                output = staging.slot_output(packers[name], self._id + place, None, slots, place)
                message.outputs += [output] * (self.rank == 0)
        except (RequestCancelled, Unreachable):
            raise
        except BaseException as error:
            # The other ranks cannot be asked a second time, and this one's part of the slot is unwritten.
            self.fail(error, retry=isinstance(error, Overloaded))
            self._cancelled = True
            raise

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
