"""Work that is not a request: flushes, direct transfers and probes. Each is settled exactly once."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from disagg_transfer.controller.context import Context
from disagg_transfer.controller.records import Client, Worker
from disagg_transfer.controller.scheduler import Scheduler
from disagg_transfer.controller.workers import Workers
from disagg_transfer.wire import worker as wire
from disagg_transfer.wire.client import Flush, Probe, Reply
from disagg_transfer.wire.common import Failure

MAX_ERRANDS = 100_000
PROBE_TIMEOUT_S = 30.0

Settle = Callable[[Failure | None], None]


@dataclass(slots=True)
class _Errand:
    worker: Worker
    settle: Settle
    sent_as: tuple[Worker, int] | None  # a direct transfer's sender, and its errand there


class Errands:
    def __init__(self, context: Context, workers: Workers, scheduler: Scheduler) -> None:
        self._context, self._workers, self._scheduler = context, workers, scheduler
        self.open: dict[int, _Errand] = {}
        self._by_sender: dict[tuple[Worker, int], int] = {}
        workers.on_gone = self._on_worker_gone

    def on_flush(self, client: Client, call: Flush) -> None:
        waiting = {worker.name for worker in self._workers.by_name.values()}
        flushed = sorted(waiting)
        failures: list[Failure] = []

        def settle(worker: Worker, failure: Failure | None) -> None:
            waiting.remove(worker.name)
            if failure:
                failures.append(replace(failure, worker=worker.name, role=worker.registration.role))
            if not waiting:
                self._context.send(client, Reply(call.call, flushed, failures[0] if failures else None))

        if not waiting:
            self._context.send(client, Reply(call.call, flushed))
        for worker in self._workers.by_name.values():
            if errand := self._open(worker, partial(settle, worker)):
                self._scheduler.flush(worker, wire.FlushRunners(errand))

    def on_forward(self, sender: Worker, forward: wire.Forward) -> None:
        def settle(failure: Failure | None) -> None:
            self._context.send(sender, wire.Settled(forward.errand, failure))

        if target := self._find(forward.worker, settle):
            payload = replace(forward.payload, origin=sender.registration.origin)
            if errand := self._open(target, settle, (sender, forward.errand)):
                self._context.send(target, wire.Deliver(errand, payload, forward.timeout_s, forward.key))

    def on_landed(self, worker: Worker, landed: wire.Landed) -> None:
        errand = self.open.get(landed.errand)
        if errand and errand.worker is worker and errand.sent_as:
            self._context.send(errand.sent_as[0], wire.Landed(errand.sent_as[1]))

    def on_verdict(self, sender: Worker, verdict: wire.Verdict) -> None:
        if id := self._by_sender.get((sender, verdict.errand)):
            self._context.send(self.open[id].worker, wire.Verdict(id, verdict.keep))

    def on_probe(self, client: Client, call: Probe) -> None:
        def settle(failure: Failure | None) -> None:
            self._context.send(client, Reply(call.call, failure=failure))

        if (source := self._find(call.source, settle)) and (target := self._find(call.target, settle)):
            payload = replace(source.registration.sample, origin=source.registration.origin)
            if errand := self._open(target, settle):
                self._context.send(target, wire.Deliver(errand, payload, PROBE_TIMEOUT_S))

    def on_settled(self, worker: Worker, message: wire.Settled) -> None:
        errand = self.open.get(message.errand)
        if errand and errand.worker is worker:
            self._settle(message.errand, message.failure)

    def _settle(self, id: int, failure: Failure | None) -> None:
        errand = self.open.pop(id)
        if errand.sent_as:
            self._by_sender.pop(errand.sent_as, None)
        errand.settle(failure)

    def _find(self, name: str, settle: Settle) -> Worker | None:
        worker = self._workers.by_name.get(name)
        if worker is None:
            settle(Failure("unreachable", f"no worker named {name!r} is registered"))
        return worker

    def _open(self, worker: Worker, settle: Settle, sent_as: tuple[Worker, int] | None = None) -> int | None:
        """The new errand's id, for the caller to send. None if it has been refused."""
        if len(self.open) >= MAX_ERRANDS:
            settle(Failure("overloaded", f"{MAX_ERRANDS} flushes and direct transfers are under way"))
            return None
        errand = self._context.new_id()
        self.open[errand] = _Errand(worker, settle, sent_as)
        if sent_as:
            self._by_sender[sent_as] = errand
        return errand

    def _on_worker_gone(self, worker: Worker) -> None:
        failure = Failure("unreachable", f"worker {worker.name} went away")
        for errand in [id for id, errand in self.open.items() if errand.worker is worker]:
            self._settle(errand, failure)
        for sender, errand in self._by_sender:
            if sender is worker:
                self.on_verdict(sender, wire.Verdict(errand, keep=False))
