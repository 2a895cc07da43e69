"""Puts what one job hands on where its daemon can send it from: its output, and its stream's chunks."""

import threading
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any, Final

import msgspec

from disagg_transfer.canary.pieces import has_several
from disagg_transfer.config.graph import CLIENT
from disagg_transfer.errors import ConfigError, Overloaded, PayloadError, RequestCancelled, Unreachable
from disagg_transfer.limits import INLINE_BYTES, STREAMED_OVERHEAD_BYTES
from disagg_transfer.payload.packer import Packer
from disagg_transfer.payload.small import pack_value
from disagg_transfer.payload.sources import Source
from disagg_transfer.runner import staging
from disagg_transfer.runner.connection import Connection
from disagg_transfer.runner.mappings import Leased
from disagg_transfer.runner.slot_view import SlotView
from disagg_transfer.wire import local
from disagg_transfer.wire.common import Failure, Message, Portion, sendable

_decode_pieces = msgspec.msgpack.Decoder(dict[str, bytes]).decode


def _ends_request(portions: list[Portion] | None) -> bool:
    return any(portion.follower == CLIENT for portion in portions or ())


def _only_checked(digests_of: Callable[[Source], bytes], source: Source) -> bytes:
    """A client reads payload format 1, which has no digests."""
    digests_of(source)
    return b""


class Writer:
    no_room: str | None = None  # why the daemon refused a payload: not the handler's fault
    spoiled = False  # the other ranks cannot be asked a second time, and this one's share is unwritten
    chunks = streamed_bytes = 0
    stalled_s = 0.0
    digests_of: Callable[[Source], bytes] | None = None  # while a cache is watched

    def __init__(self, connection: Connection, job: int) -> None:
        self._connection, self._job = connection, job
        self.lock = threading.Lock()  # the daemon finds a job one slot at a time

    def stage(
        self,
        payloads: dict[str, Any],
        portions: list[Portion] | None,
        empties: list[tuple[Leased, SlotView]],
        room: int,
        slots: list[Leased],
    ) -> list[local.Output]:
        """Up to `room` bytes go inline. It adds the slots that it writes to `slots`."""
        connection, adoptable, ranges = self._connection, [], []
        if empties and len(payloads) == 1:  # one payload could spoil another's
            for slot, view in empties:
                if view.writes_through:
                    adoptable.append(slot)
                    ranges.append((view.address, len(view.data)))
        packers, digests_of = {}, self.digests_of
        if digests_of and (
            not connection.graph.followers[connection.settings.role] or _ends_request(portions)
        ):
            digests_of = partial(_only_checked, digests_of)
        for name in payloads:
            packers[name] = Packer(
                payloads[name],
                empties=ranges,
                shards_only=connection.rank > 0,
                root=name,
                for_pool=True,
                digests_of=digests_of,
            )
        if connection.settings.ranks > 1 and any(packer.pieces for packer in packers.values()):
            return self._stage_with_other_ranks(packers, self._job, slots)
        checksum, stamp, outputs, large = connection.settings.checksum, self._job, [], []
        for packer in packers.values() if connection.rank == 0 else ():
            if (size := packer.lay_out()) <= room and not packer.adopted:
                outputs.append(staging.inline_output(packer, stamp, checksum))
                room -= size
            else:
                large.append((stamp, packer, size))
            stamp += 1
        if large:
            slots += [adoptable[index] for _, packer, _ in large for index in packer.adopted]
            _, packer, size = large[0]
            in_order = len(packers) == 1 and not packer.adopted and self._moves_in_pieces(size)
            slots += self._reserve([size for _, _, size in large], in_order=in_order, portions=portions)
            on_staged = self._tell_staged if in_order else None
            for place, (stamp, packer, _) in enumerate(large):
                output = staging.slot_output(packer, stamp, checksum, slots, place, on_staged)
                outputs.insert(stamp - self._job, output)
        return outputs

    def _moves_in_pieces(self, size: int) -> bool:
        connection = self._connection
        has_followers = bool(connection.graph.followers[connection.settings.role])
        return has_followers and connection.pool_device == "cpu" and has_several(size)

    def _tell_staged(self, size: int) -> None:
        self._connection.outlet.send(local.Staged(self._job, size))

    def stream(self, chunk: Any, timeout_s: float | None) -> None:
        connection, slots = self._connection, list[Leased]()
        role, ranks, stamp = (
            connection.settings.role,
            connection.settings.ranks,
            self._job ^ (self.chunks + 1) << 32,
        )
        if connection.graph.readers[role]:
            packer = Packer(
                chunk,
                shards_only=connection.rank > 0,
                root="chunk",
                for_pool=True,
                digests_of=self.digests_of,
            )
            if ranks > 1 and packer.pieces:
                outputs = self._stage_with_other_ranks(
                    {"chunk": packer}, stamp, slots, chunk="slot", timeout_s=timeout_s
                )
                connection.outlet.send(local.Write(self._job, next(iter(outputs), None), slots[0].lease.id))
            else:
                self._send_for_all(
                    lambda: self._written(packer, stamp, timeout_s, slots),
                    timeout_s,
                    [local.Write(self._job)],
                )
        elif connection.graph.followers[role]:
            raise ConfigError(
                f'no role streams from {connection.role}; set stream_from = "{connection.role}" on the '
                "follower that is to read its chunks, or call `job.emit` to reach the client"
            )
        else:
            self._send_for_all(lambda: self._emitted(chunk, timeout_s), timeout_s, [])
        self.chunks += 1

    def _send_for_all(
        self, message: Callable[[], Message], timeout_s: float | None, blank: list[Message]
    ) -> None:
        """Rank 0 sends it, and a refusal raises on all ranks. One that sends none sends `blank` instead."""
        connection, outlet = self._connection, self._connection.outlet
        if connection.rank > 0:
            for each in blank:
                outlet.send(each)
            if timeout_s is not None:
                self._await_rank_0()
        elif timeout_s is None or connection.settings.ranks == 1:
            outlet.send(message())
        else:
            try:
                outlet.post(message())
            except (Overloaded, PayloadError) as error:
                for each in blank:
                    outlet.post(each)
                name: Final = "overloaded" if isinstance(error, Overloaded) else "payload"
                outlet.send(local.Streamed(self._job, Failure(name, sendable(str(error)))))
                raise
            outlet.send(local.Streamed(self._job))

    def _await_rank_0(self) -> None:
        connection, outcomes = self._connection, self._connection.flow_of(self._job).outcomes
        connection.wait(lambda: outcomes or connection.is_unwanted(self._job))
        if outcomes and (refusal := outcomes.pop(0)):
            raise refusal.to_error()

    def _written(
        self, packer: Packer, stamp: int, timeout_s: float | None, slots: list[Leased]
    ) -> local.Write:
        checksum = self._connection.settings.checksum
        if (size := packer.lay_out()) <= INLINE_BYTES:
            output = staging.inline_output(packer, stamp, checksum)
            self._take_credit(size, timeout_s)
        else:
            slots += self._reserve([size], chunk="slot", timeout_s=timeout_s)
            output = staging.slot_output(packer, stamp, checksum, slots)
            self.streamed_bytes += size + STREAMED_OVERHEAD_BYTES
        return local.Write(self._job, output)

    def _emitted(self, chunk: Any, timeout_s: float | None) -> local.Emit:
        value = pack_value(chunk, "the chunk", whole=self._connection.settings.ranks > 1)
        self._take_credit(len(value), timeout_s)
        return local.Emit(self._job, value, streamed=True)

    def _take_credit(self, size: int, timeout_s: float | None) -> None:
        flow, total = (
            self._connection.flow_of(self._job),
            self.streamed_bytes + size + STREAMED_OVERHEAD_BYTES,
        )
        if total > flow.credit_bytes:
            self._connection.catch_up()
        if total > flow.credit_bytes:
            self._reserve([size], chunk="inline", timeout_s=timeout_s)
        self.streamed_bytes = total

    def _reserve(self, sizes: list[int], **options: Any) -> list[Leased]:
        began = perf_counter()
        try:
            _, slot = self._connection.call(lambda call: local.Reserve(call, sizes, self._job, **options))
        except (PayloadError, Overloaded) as refusal:
            self.no_room = str(refusal)
            raise
        finally:
            self.stalled_s += perf_counter() - began if "chunk" in options else 0.0
        return [slot] if slot else []

    def _stage_with_other_ranks(
        self, packers: dict[str, Packer], stamp: int, slots: list[Leased], **options: Any
    ) -> list[local.Output]:
        rank, is_chunk = self._connection.rank, "chunk" in options
        own = msgspec.msgpack.encode({name: packer.pieces for name, packer in packers.items()})
        try:
            answer, _ = self._connection.call(lambda call: local.Pieces(call, self._job, own, is_chunk))
            by_rank = [_decode_pieces(pieces) if pieces else {} for pieces in answer.pieces]
            for other, pieces in enumerate(by_rank):
                if name := next((name for name in pieces if pieces[name] and not by_rank[0].get(name)), None):
                    raise PayloadError(f"{name}: rank {other} returned Shards, and rank 0 did not")
            written = {place: name for place, name in enumerate(by_rank[0]) if name in packers}
            sizes = [
                packers[name].lay_out([pieces.get(name, b"") for pieces in by_rank], rank)
                for name in written.values()
            ]
            slots += self._reserve(sizes, all_ranks=True, **options)
            outputs = [
                staging.slot_output(packers[name], stamp + place, None, slots, place)
                for place, name in written.items()
            ]
        except (RequestCancelled, Unreachable):
            raise
        except BaseException as error:
            self.spoiled = not (is_chunk and isinstance(error, Overloaded))  # which every rank gets
            raise
        self.streamed_bytes += (sizes[0] + STREAMED_OVERHEAD_BYTES) * is_chunk if sizes else 0
        return outputs if rank == 0 else []
