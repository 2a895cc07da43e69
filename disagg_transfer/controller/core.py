"""The controller's decisions. Messages and the time go in, and messages come out in `outbox`.

There is no socket, clock or thread here, so a simulator can run it.
"""

import logging
import random
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from msgspec import to_builtins
from msgspec.structs import replace

from disagg_transfer.config import Config
from disagg_transfer.controller import reports
from disagg_transfer.controller.clients import Clients
from disagg_transfer.controller.context import Context
from disagg_transfer.controller.drains import Drains
from disagg_transfer.controller.errands import Errands
from disagg_transfer.controller.records import Client, Worker
from disagg_transfer.controller.scheduler import Scheduler
from disagg_transfer.controller.workers import Workers
from disagg_transfer.wire import client as from_client
from disagg_transfer.wire import worker as from_worker
from disagg_transfer.wire.common import PHASES, Chunk, Failure, Fetch, Message, Ping, Refused, Stranger

log = logging.getLogger(__name__)

TICK_S = 0.25
_VIOLATIONS_IN_STATUS = 10
_MAY_END_A_DRAIN = frozenset((from_worker.Report, from_worker.Done, from_worker.Ended))


class ControllerCore:
    def __init__(self, config: Config, random: random.Random) -> None:
        self.context = context = Context(config, random)
        self.outbox = context.outbox
        self.scheduler = scheduler = Scheduler(context)
        self.clients = clients = Clients(context, scheduler)
        self.workers = workers = Workers(context, scheduler)
        self.errands = errands = Errands(context, workers, scheduler)
        self.drains = Drains(context, scheduler)
        self.bad_messages = 0
        self._from_client: dict[type, Callable[[Client, Any], None]] = {
            from_client.Submit: clients.on_submit,
            from_client.Withdraw: clients.on_withdraw,
            from_client.Reject: self._on_reject,
            from_client.Cancel: self._on_cancel,
            from_client.Status: self._on_status,
            from_client.Trace: self._on_trace,
            from_client.Drain: self._on_drain,
            from_client.Violations: self._on_violations,
            from_client.Flush: errands.on_flush,
            from_client.Probe: errands.on_probe,
            Fetch: clients.on_fetch,
            Chunk: clients.on_chunk,
            Ping: lambda client, ping: None,
        }
        self._from_worker: dict[type, Callable[[Worker, Any], None]] = {
            from_worker.Arrived: scheduler.on_arrived,
            from_worker.Started: scheduler.on_started,
            from_worker.Emitted: scheduler.on_emitted,
            from_worker.Done: scheduler.on_done,
            from_worker.Ended: scheduler.on_ended,
            from_worker.Checked: scheduler.on_checked,
            from_worker.Report: workers.on_report,
            from_worker.Violated: workers.on_violated,
            from_worker.Leave: lambda worker, leave: workers.lose(worker, "has left", logging.INFO),
            from_worker.Offer: lambda worker, offer: worker.offers.append(offer.destination),
            from_worker.Rescind: lambda worker, rescind: worker.offers.clear(),
            from_worker.Forward: errands.on_forward,
            from_worker.Landed: errands.on_landed,
            from_worker.Verdict: errands.on_verdict,
            from_worker.Settled: errands.on_settled,
            Fetch: lambda worker, fetch: context.send(worker, clients.input_chunk(fetch)),
            Chunk: lambda worker, chunk: worker.downloads.on_chunk(chunk),
        }

    def on_messages(
        self, peer: Hashable, messages: Iterable[Message], now: float, trusted: bool = True
    ) -> None:
        self.context.set_time(now)
        for message in messages:
            kind = type(message)
            if not trusted and isinstance(message, from_client.Drain | from_client.Probe):
                verb = kind.__name__.lower()
                refusal = Failure("config", f"a client's key cannot {verb} a worker; use the service key")
                self.outbox.append((peer, from_client.Reply(message.call, failure=refusal)))
            elif (worker := self.workers.by_peer.get(peer)) and (on_worker := self._from_worker.get(kind)):
                worker.silent_s = 0.0
                on_worker(worker, message)
                if worker.report.state == "draining" and kind in _MAY_END_A_DRAIN:
                    self.drains.review(worker)
            elif (client := self.clients.by_peer.get(peer)) and (on_client := self._from_client.get(kind)):
                on_client(client, message)
            elif isinstance(message, from_client.Hello) and not worker:
                self.clients.on_hello(peer, message)
            elif not trusted and kind not in self._from_client:
                self.on_bad_message(peer, "a client's key cannot act as a worker")
            elif isinstance(message, from_worker.Register) and not client:
                self.workers.on_register(peer, message)
            elif worker or client:
                self.on_bad_message(peer, f"a {kind.__name__} message does not belong on this connection")
            else:
                self.outbox.append((peer, Stranger()))
                return

    def on_bad_message(self, peer: Hashable, reason: str) -> None:
        self.bad_messages += 1
        if self.bad_messages.bit_count() == 1:  # a flood must not fill the log
            log.warning("bad message number %d: %s", self.bad_messages, reason)
        self.outbox.append((peer, Refused(reason)))

    def on_disconnected(self, peer: Hashable, now: float) -> None:
        self.context.set_time(now)
        if worker := self.workers.by_peer.get(peer):
            self.workers.lose(worker, "closed its connection")
        elif client := self.clients.by_peer.get(peer):
            self.clients.lose(client)

    def on_backlog_full(self, peer: Hashable) -> None:
        if worker := self.workers.by_peer.get(peer):
            self.workers.lose(worker, "stopped reading")
        if client := self.clients.by_peer.get(peer):
            self.clients.on_backlog_full(client)

    def tick(self, now: float) -> None:
        """Call every TICK_S. Silence is counted in ticks, so a frozen controller blames no peer for it."""
        self.context.set_time(now)
        self.workers.tick(TICK_S)
        self.clients.tick(TICK_S)
        self.scheduler.ledger.forget_old(now)
        self.expire(now)
        self.drains.tick(TICK_S)
        for hop in range(len(self.scheduler.balancers)):
            self.scheduler.dispatch(hop)
        # A ping that cannot be sent is how a closed connection shows itself.
        self.outbox += [(peer, Ping()) for peer in (*self.workers.by_peer, *self.clients.by_peer)]

    def expire(self, now: float) -> None:
        self.context.set_time(now)
        self.scheduler.expire()

    def status(self) -> dict[str, Any]:
        context, workers = self.context, self.workers
        everyone = [*workers.by_name.values(), *workers.gone.values()]
        everyone.sort(key=lambda worker: (worker.hop, worker.name))
        return {
            "pipeline": context.config.name,
            "requests": reports.describe_requests(self.scheduler.ledger, context.roles),
            "roles": [
                {
                    "name": role,
                    "waiting": len(balancer),
                    "retries": {cause: n for (name, cause), n in context.retries.items() if name == role},
                    "jobs_done": totals.jobs_done,
                    "seconds": dict(zip(PHASES, totals.seconds, strict=True)),
                }
                for role, balancer, totals in zip(
                    context.roles, self.scheduler.balancers, context.totals, strict=True
                )
            ],
            "workers": [reports.describe_worker(worker) for worker in everyone],
            "clients": len(self.clients.by_peer),
            "buffered_bytes": self.clients.input_bytes + self.clients.result_bytes,
            "bad_messages": self.bad_messages,
            "violations": workers.violations_total,
            "recent_violations": to_builtins(list(workers.violations)[-_VIOLATIONS_IN_STATUS:]),
        }

    def _reply(self, client: Client, call: from_client.Call, value: Any) -> None:
        self.context.send(client, from_client.Reply(call.call, value))

    def _on_reject(self, client: Client, reject: from_client.Reject) -> None:
        self.clients.on_withdraw(client, reject)
        self.workers.record(reject.violation)

    def _on_cancel(self, client: Client, call: from_client.Cancel) -> None:
        active = list(self.scheduler.ledger.active_by_id.get(call.request_id, ()))
        for request in active:
            self.scheduler.finish(request, Failure("cancelled", f"request {request.id!r} was cancelled"))
        self._reply(client, call, bool(active))

    def _on_status(self, client: Client, call: from_client.Status) -> None:
        if call.request_id is None:
            self._reply(client, call, self.status())
        else:
            request = self.scheduler.ledger.by_id.get(call.request_id)
            self._reply(client, call, request and reports.describe_request(request, self.context.roles))

    def _on_trace(self, client: Client, call: from_client.Trace) -> None:
        request = self.scheduler.ledger.by_id.get(call.request_id)
        self._reply(
            client, call, request and reports.describe_trace(request, self.context.roles, self.context.now)
        )

    def _on_violations(self, client: Client, call: from_client.Violations) -> None:
        self._reply(client, call, list(self.workers.violations))

    def _on_drain(self, client: Client, call: from_client.Drain) -> None:
        failure = None
        if worker := self.workers.by_name.get(call.worker):
            self.context.send(worker, from_worker.StartDrain())
            if worker.report.state != "drained":
                self.workers.on_report(worker, replace(worker.report, state="draining"))
        else:
            failure = Failure("unreachable", f"no worker named {call.worker!r} is registered")
        self.context.send(client, from_client.Reply(call.call, failure=failure))
