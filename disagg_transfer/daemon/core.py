"""The daemon's decisions. Events and the time go in; messages and commands come out through `context`.

There is no socket, clock or thread here, so a simulator can run it. This file only joins the parts:

    in:   inbound, which uses borrowing or grants  ->  jobs, batches  ->  ranks, leases
    out:  outputs  ->  staged  ->  lending or pushes
    both: pools, overflow, checks, sweep, data_ports, drain
    for no request: direct_sends, deliveries
"""

import logging
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from disagg_transfer.canary.checksums import inline_checksum
from disagg_transfer.canary.seal import signed
from disagg_transfer.daemon.batches import Batches
from disagg_transfer.daemon.borrowing import Borrowing
from disagg_transfer.daemon.commands import Exit, Reconnect
from disagg_transfer.daemon.context import Context
from disagg_transfer.daemon.data_ports import DataPorts
from disagg_transfer.daemon.deliveries import Deliveries
from disagg_transfer.daemon.direct_sends import DirectSends, token_of
from disagg_transfer.daemon.drain import Drain
from disagg_transfer.daemon.grants import Grants
from disagg_transfer.daemon.inbound import Inbound
from disagg_transfer.daemon.jobs import Jobs
from disagg_transfer.daemon.layout import SAMPLE_BYTES
from disagg_transfer.daemon.leases import Leases
from disagg_transfer.daemon.lending import Lending
from disagg_transfer.daemon.outputs import Outputs
from disagg_transfer.daemon.overflow import Overflow
from disagg_transfer.daemon.pools import Pool
from disagg_transfer.daemon.pushes import Pushes
from disagg_transfer.daemon.ranks import Ranks
from disagg_transfer.daemon.slots import Slot, total_size
from disagg_transfer.daemon.staged import Stage, Staged
from disagg_transfer.daemon.sweep import Sweep
from disagg_transfer.errors import ProtocolError
from disagg_transfer.wire import local, peer, worker
from disagg_transfer.wire.common import (
    SERVICE_VERSION,
    Chunk,
    Fetch,
    Message,
    Parcel,
    Ping,
    Refused,
    Seal,
    Stranger,
)

log = logging.getLogger(__name__)
T = TypeVar("T")

TICK_S = 0.25


class DaemonCore:
    def __init__(self, context: Context) -> None:
        self.context, role = context, context.role
        self.overflow = overflow = Overflow(context)
        self.send_pool = Pool(context, overflow, "send_pool", context.send_segment, role.send_pool_bytes)
        self.receive_pool = Pool(
            context, overflow, "receive_pool", context.receive_segment, role.receive_pool_bytes
        )
        self.ports, self.drain = ports, drain = DataPorts(context), Drain(context)
        self.stage = stage = Stage(context, self.send_pool, _stage_sample(context))
        self.grants, self.borrowing = Grants(context, ports), Borrowing(context, stage)
        self.inbound = inbound = Inbound(context, self.receive_pool, self.grants, self.borrowing)
        self.pushes = Pushes(context, self.send_pool, stage, ports)
        self.lending = Lending(context, self.send_pool, stage)
        self.ranks, self.leases = ranks, leases = Ranks(context), Leases(context)
        self.batches = batches = Batches(context, ranks, inbound)
        self.outputs = outputs = Outputs(context, self.send_pool, ranks, leases)
        self.jobs = jobs = Jobs(context, ranks, batches, inbound, leases, outputs, stage)
        self.sends = sends = DirectSends(context, leases, stage)
        self.deliveries = deliveries = Deliveries(context, ranks, inbound, leases, drain)
        self.sweep = Sweep(context, (self.send_pool, self.receive_pool), stage, inbound)
        self._reported: tuple[str, int, bool] | None = None
        self._controller_silent_s = 0.0
        self._from_controller: dict[type, Callable[[Any], None]] = {
            worker.Registered: self._on_registered,
            worker.Assign: jobs.on_assign,
            worker.Abort: jobs.on_abort,
            worker.Delivered: stage.on_delivered,
            worker.Keep: self._on_keep,
            worker.Drop: lambda message: stage.remove(message.ticket),
            worker.Deliver: deliveries.on_deliver,
            worker.Verdict: deliveries.on_verdict,
            worker.Landed: sends.on_landed,
            worker.Settled: sends.on_settled,
            worker.FlushRunners: batches.on_flush_runners,
            worker.StartDrain: lambda _: drain.start(),
            worker.Dismissed: drain.on_dismissed,
            worker.Gone: lambda gone: ports.forget(gone.start_id),
            peer.Grant: self.pushes.on_grant,
            Fetch: stage.on_fetch,
            Chunk: lambda chunk: inbound.downloads.on_chunk(chunk),
            Ping: lambda _: context.tell_controller(self.report()),
            Refused: self._on_refused,
            Stranger: lambda _: context.commands.append(Reconnect()),
        }
        self._from_peer: dict[type, Callable[[Any, str], None]] = {
            peer.Knock: lambda knock, host: self.pushes.on_knock(knock),
            peer.Grant: self.pushes.on_grant,
            peer.Pushing: self.grants.on_pushing,
            peer.Pushed: lambda pushed, host: self.grants.on_pushed(pushed),
        }
        self._from_rank: dict[type, Callable[[int, Any], None]] = {
            local.Take: ranks.on_take,
            local.Finish: jobs.on_finish,
            local.Fail: jobs.on_fail,
            local.Emit: jobs.on_emit,
            local.Reserve: lambda link, message: outputs.on_reserve(
                link, message, jobs.open.get(message.job)
            ),
            local.Pieces: lambda link, message: outputs.on_pieces(link, message, jobs.open.get(message.job)),
            local.Flushed: batches.on_flushed,
            local.Send: sends.on_send,
            local.Receive: deliveries.on_receive,
            local.Discard: deliveries.on_discard,
            local.Bye: lambda link, _: jobs.on_runner_left(link, "left"),
        }
        self._from_any_link: dict[type, Callable[[int, Any], None]] = {
            local.Release: leases.on_release,
            local.Claimed: deliveries.on_claimed,
            local.Abandon: self._on_abandon,
            local.Borrow: self.lending.on_borrow,
            local.Return: self.lending.on_return,
        }

    @property
    def state(self) -> worker.WorkerState:
        if self.drain.started:
            return "drained" if self.ranks.closed else "draining"
        if not self.ranks.ready:
            return "starting"
        return (
            "ready"
            if self.sweep.healthy and not (self.grants.quarantined and self._half_is_lost())
            else "unhealthy"
        )

    @property
    def wake_at(self) -> float | None:
        """When `wake` must be called, if a tick would be too late."""
        if not (self.deliveries.receives or self.sends.open):
            return self.batches.wake_at
        times = (self.batches.wake_at, *self.deliveries.deadlines, *self.sends.deadlines)
        return min((at for at in times if at is not None), default=None)

    @property
    def has_work(self) -> bool:
        """Whether stopping now would drop something."""
        transfers = self.sends.open or self.deliveries.open or self.pushes.counted or self.outputs.jobless
        jobs = self.jobs.by_id or self.batches.line or self.batches.flush
        return bool(jobs or transfers) or not self.stage.all_delivered

    def connect(self, now: float) -> None:
        """Call with each new connection to the controller. All that the last one brought is dropped."""
        context, role = self.context, self.context.role
        context.now, context.registered, self._controller_silent_s = now, False, 0.0
        context.to_controller.clear()
        if self.jobs.by_id or not self.stage.all_delivered:
            self.drain.give_up("the work that it had when it lost the controller")
        self.jobs.on_controller_lost()
        self.sends.on_controller_lost()
        self.deliveries.on_controller_lost()
        self.ports.on_controller_lost()
        self.inbound.on_controller_lost()
        self.grants.on_controller_lost()
        self.stage.clear()
        register = worker.Register(
            version=SERVICE_VERSION,
            settings=worker.agreed_settings(context.config),
            origin=context.origin,
            role=role.name,
            transport=context.transport,
            pid=context.pid,
            concurrency=context.concurrency,
            max_receives=context.config.transfer.max_receives,
            receive_pool_bytes=role.receive_pool_bytes,
            overflow_bytes=role.overflow_bytes,
            sample=Parcel(SAMPLE_BYTES, self.stage.sample.seal, ticket=self.stage.sample.ticket),
            network=context.network,
            attach_within_s=None if role.handler else role.hang_grace_s,
        )
        context.to_controller.append(register)
        self._settle()

    def on_controller(self, messages: Iterable[Message], now: float) -> None:
        self.context.now, self._controller_silent_s = now, 0.0
        for message in messages:
            self._from_controller[type(message)](message)
        self._settle()

    def on_peer(self, messages: Iterable[Message], host: str, now: float) -> None:
        self.context.now = now
        for message in messages:
            self._from_peer[type(message)](message, host)
        self._settle()

    def on_link(self, link: int, pid: int, messages: Iterable[Message], now: float) -> None:
        """From a runner, a borrower or a lender. After a ProtocolError, close that link."""
        self.context.now = now
        for message in messages:
            if on_rank := self._from_rank.get(type(message)):
                if link in self.ranks.by_link:  # a dismissed runner's words count for nothing
                    on_rank(link, message)
            elif on_any := self._from_any_link.get(type(message)):
                on_any(link, message)
            elif isinstance(message, local.Shared | local.Unshared | local.Lent):
                self.borrowing.on_message(link, message)
            elif isinstance(message, local.Attach) and link not in self.context.shared:
                self.ranks.on_attach(link, message, pid)
            else:
                raise ProtocolError(f"a {type(message).__name__} message does not belong on this link")
        self._settle()

    def on_link_closed(self, link: int, now: float) -> None:
        """Call only once no process at the far end can touch a slot."""
        self.context.now = now
        if link in self.ranks.by_link:
            self.jobs.on_runner_left(link, "closed its connection")
            self.ranks.forget(link)
        if link in self.borrowing.by_link:
            self.borrowing.on_closed(link)
        self.context.shared.pop(link, None)
        self.sends.on_closed(link)
        self.deliveries.on_closed(link)
        self.leases.on_closed(link)
        self.lending.on_closed(link)
        self._settle()

    def on_runner_exited(self, reason: str, now: float) -> None:
        """A runner that this daemon started has died."""
        self.context.now = now
        self.jobs.lose_runners(reason)
        self._settle()

    def on_completed(self, then: Callable[[T], None], result: T, now: float) -> None:
        self.context.now = now
        then(result)
        self._settle()

    def terminate(self, now: float) -> None:
        self.context.now = now
        self.drain.start()
        self._settle()

    def wake(self, now: float) -> None:
        self.context.now = now
        self.outputs.expire()
        self.sends.expire()
        self.deliveries.expire()
        self._settle()

    def tick(self, now: float) -> None:
        """Call every TICK_S."""
        context = self.context
        context.now = now
        self._controller_silent_s += TICK_S
        if self._controller_silent_s > 2 * context.worker_timeout_s:
            self._controller_silent_s = 0.0
            context.commands.append(Reconnect())
        for part in (self.jobs, self.grants, self.inbound, self.pushes, self.borrowing):
            part.tick()
        for room in (self.send_pool, self.receive_pool, self.overflow):
            room.serve()
        self.sweep.tick(TICK_S)
        self.wake(now)

    def report(self) -> worker.Report:
        send, receive = self.send_pool.allocator.used_bytes, self.receive_pool.allocator.used_bytes
        receive += total_size(self.grants.claimed)
        usage = worker.Usage(
            send_pool_bytes=self.send_pool.size,
            send_used_bytes=send,
            receive_pool_bytes=self.receive_pool.size,
            receive_used_bytes=receive,
            overflow_used_bytes=self.overflow.used_bytes,
            used_bytes=send + receive + self.overflow.used_bytes,
            quarantined_bytes=self.grants.quarantined_bytes,
            kept_bytes=self.leases.kept_bytes,
            lent_bytes=self.lending.lent_bytes,
        )
        pids = [rank.pid for rank in sorted(self.ranks.by_link.values(), key=lambda rank: rank.number)]
        self._reported = self._news()
        return worker.Report(
            self.state,
            self.jobs.stale_count,
            pids,
            usage,
            self.context.counters,
            self.ranks.ready,
            list(self.drain.given_up),
        )

    def _settle(self) -> None:
        self.batches.form()
        if self.drain.started and self.drain.may_end and not self.ranks.closed and not self.has_work:
            self.ranks.closed = True
            self.ranks.dismiss(None)
            self.stage.clear()
            log.info("drained")
        if self.context.registered and self._reported != self._news():
            # First, so that the controller does not assign again the jobs that are being handed back.
            self.context.to_controller.insert(0, self.report())

    def _news(self) -> tuple[str, int, bool]:
        """What the controller must hear of at once."""
        return self.state, self.jobs.stale_count, self.ranks.ready

    def _on_abandon(self, link: int, abandon: local.Abandon) -> None:
        self.sends.on_abandon(link, abandon)
        self.deliveries.on_abandon(link, abandon)

    def _half_is_lost(self) -> bool:
        """A pool in GPU memory cannot be fenced, so what is quarantined there stays so until a restart."""
        role = self.context.role
        return role.pool_device != "cpu" and self.grants.quarantined_bytes > role.receive_pool_bytes // 2

    def _on_registered(self, registered: worker.Registered) -> None:
        context = self.context
        context.registered, context.worker_timeout_s, self._reported = True, registered.worker_timeout_s, None
        log.info("registered with the controller at %s", context.config.controller.address)
        self.grants.offer()

    def _on_refused(self, refused: Refused) -> None:
        if self.context.registered:
            log.warning("the controller could not use a message: %s", refused.reason)
            self.context.commands.append(Reconnect())
        else:
            self.context.commands.append(Exit(f"the controller refused this worker: {refused.reason}"))

    def _on_keep(self, keep: worker.Keep) -> None:
        self.pushes.give_up(keep.ticket)
        self.stage.on_keep(keep)


def _stage_sample(context: Context) -> Staged:
    data, offset = context.random.randbytes(SAMPLE_BYTES), context.layout.send_bytes - SAMPLE_BYTES
    context.memory[context.send_segment].write(offset, data)
    seal = signed(Seal(token_of(None), 0, 1, 0, checksums=inline_checksum(data)), SAMPLE_BYTES)
    slot = Slot(context.send_segment, offset, SAMPLE_BYTES, lambda slot: None)
    return Staged(context.random.randbytes(16), [slot], seal, "", context.now)
