"""Workers: who may join, who has gone, and who is out of rotation for producing violations."""

import logging
from collections import deque
from collections.abc import Callable, Hashable

from disagg_transfer.controller.context import Context
from disagg_transfer.controller.records import Worker
from disagg_transfer.controller.scheduler import Scheduler
from disagg_transfer.logs import about
from disagg_transfer.wire import worker as wire
from disagg_transfer.wire.common import Ping, Refused, Stranger, Violation, version_mismatch
from disagg_transfer.wire.downloads import Downloads

log = logging.getLogger(__name__)

STRIKES = 5
STRIKES_WITHIN_S = 60.0
BENCHED_FOR_S = 300.0
KEPT_VIOLATIONS = 1000
KEPT_GONE_WORKERS = 100
_LAST_WORDS_S = 0.5  # what a dead daemon sent may still arrive for this long


class Workers:
    on_gone: Callable[[Worker], None]

    def __init__(self, context: Context, scheduler: Scheduler) -> None:
        self._context, self._scheduler = context, scheduler
        self._settings = wire.agreed_settings(context.config)
        self.by_peer: dict[Hashable, Worker] = {}
        self.by_name: dict[str, Worker] = {}
        self.gone: dict[str, Worker] = {}
        self.violations: deque[Violation] = deque(maxlen=KEPT_VIOLATIONS)
        self.violations_total = 0
        # A restarted daemon can be back before its old connection is known to be dead.
        # Its claim waits until the holder of the name has answered a ping, or has gone.
        self._claims: dict[str, tuple[Hashable, wire.Register, float]] = {}
        scheduler.on_strike, scheduler.on_violation = self.strike, self.record

    def on_register(self, peer: Hashable, register: wire.Register) -> None:
        context, name = self._context, register.origin.worker
        if earlier := self.by_peer.get(peer):
            self.lose(earlier, "registered again")
        holder = self.by_name.get(name)
        if holder and holder.registration.origin.start_id == register.origin.start_id:
            self.lose(holder, "lost its connection")
            holder = self.by_name.get(name)
        if reason := self._disagreement(register):
            log.warning("refused worker %s: %s", name, reason)
            context.outbox.append((peer, Refused(reason)))
        elif holder:
            if rival := self._claims.get(name):
                context.outbox.append((rival[0], Stranger()))
            self._claims[name] = peer, register, context.now
            context.send(holder, Ping())
        else:
            self._join(peer, register)

    def on_report(self, worker: Worker, report: wire.Report) -> None:
        earlier, worker.report = worker.report, report
        balancer = self._scheduler.balancers[worker.hop]
        if report.state != earlier.state:
            log.info("worker %s is %s", worker.name, report.state)
        if (report.state, report.attended) != (earlier.state, earlier.attended):
            balancer.review_rotation(self._context.now)
        balancer.rank(worker)
        self._scheduler.dispatch(worker.hop)
        claim = self._claims.get(worker.name)
        if claim and self._context.now > claim[2] + _LAST_WORDS_S:
            del self._claims[worker.name]
            reason = f"a live worker (pid {worker.registration.pid}) has the name {worker.name}; use --name"
            self._context.outbox.append((claim[0], Refused(reason)))

    def on_violated(self, worker: Worker, message: wire.Violated) -> None:
        self.record(message.violation)
        # The scheduler finds out who is to blame for a payload that arrived bad.
        if not message.violation.peer:
            self.strike(worker)

    def record(self, violation: Violation) -> None:
        violation.time = self._context.epoch + self._context.now
        self.violations.append(violation)
        self.violations_total += 1
        log.error("%s: %s", violation.worker, violation, extra=about(violation.request_id))

    def strike(self, worker: Worker) -> None:
        now, strikes = self._context.now, worker.strikes
        if worker.gone or self._context.config.canary.mode != "raise":
            return
        strikes.append(now)
        if len(strikes) >= STRIKES and strikes.popleft() > now - STRIKES_WITHIN_S:
            if worker.benched_until <= now:
                log.error("worker %s keeps producing violations; others of its role go first", worker.name)
            worker.benched_until = now + BENCHED_FOR_S
            self._scheduler.balancers[worker.hop].review_rotation(now)

    def lose(self, worker: Worker, reason: str, level: int = logging.WARNING) -> None:
        log.log(level, "worker %s %s", worker.name, reason)
        del self.by_peer[worker.peer], self.by_name[worker.name]
        worker.gone = True
        self.gone[worker.name] = worker
        if len(self.gone) > KEPT_GONE_WORKERS:
            del self.gone[next(iter(self.gone))]
        balancer = self._scheduler.balancers[worker.hop]
        balancer.remove_worker(worker)
        balancer.review_rotation(self._context.now)
        self._scheduler.on_worker_gone(worker, reason)
        self._scheduler.dispatch(worker.hop)
        self.on_gone(worker)
        start_id = worker.registration.origin.start_id
        for other in self.by_peer.values():
            other.pushers.discard(start_id)
            self._context.send(other, wire.Gone(start_id))
        if claim := self._claims.pop(worker.name, None):
            self.on_register(claim[0], claim[1])

    def tick(self, elapsed_s: float) -> None:
        context, timeout_s = self._context, self._context.config.controller.worker_timeout_s
        for worker in list(self.by_peer.values()):
            worker.silent_s += elapsed_s
            if not worker.jobs:
                worker.lookahead = 0
            if worker.silent_s > timeout_s:
                self.lose(worker, f"was silent for {timeout_s:g} s")
                context.send(worker, Stranger())
            elif 0 < worker.benched_until <= context.now:
                worker.benched_until = 0.0
                self._scheduler.balancers[worker.hop].review_rotation(context.now)

    def _disagreement(self, register: wire.Register) -> str | None:
        if mismatch := version_mismatch("the worker", register.version, "the controller"):
            return mismatch
        for key, ours in self._settings.items():
            if (theirs := register.settings.get(key)) != ours:
                return f"it disagrees on {key}: the worker has {theirs!r} and the controller {ours!r}"
        if register.role not in self._context.roles:
            return f"there is no role {register.role!r}"
        if reason := self._loopback_across_hosts(register):
            return reason
        required, who = str(self._context.config.transfer.transport), "the controller's file"
        if required == "auto":
            name = register.origin.worker
            other = next((worker for worker in self.by_peer.values() if worker.name != name), None)
            if other is None:
                return None
            required, who = other.registration.transport, f"worker {other.name}"
        if register.transport != required:
            return f"it disagrees on the transport: the worker uses {register.transport} and {who} {required}"
        return None

    def _loopback_across_hosts(self, register: wire.Register) -> str | None:
        name = register.origin.worker
        for other in self.by_name.values():
            if other.registration.network == register.network or other.name == name:
                continue
            for origin in (register.origin, other.registration.origin):
                if origin.address.startswith(("tcp://127.", "tcp://[::1]")):
                    return (
                        f"{name} and {other.name} are on different hosts, and {origin.worker} tells its "
                        f"peers to dial {origin.address}, which only its own host can. Start "
                        f"{origin.worker} with --host and an address that other hosts reach"
                    )
        return None

    def _join(self, peer: Hashable, register: wire.Register) -> None:
        context, name = self._context, register.origin.worker
        worker = Worker(
            peer,
            name,
            context.roles.index(register.role),
            register,
            Downloads(lambda fetch: context.send(worker, fetch)),
            wire.Report("starting", 0, [], wire.Usage(), wire.Counters()),
        )
        self.by_peer[peer] = self.by_name[name] = worker
        earlier = self.gone.pop(name, None)
        if earlier and earlier.registration.origin.start_id == register.origin.start_id:
            worker.jobs_done, worker.benched_until = earlier.jobs_done, earlier.benched_until
        self._scheduler.balancers[worker.hop].add_worker(worker)
        log.info("worker %s joined role %s over %s", name, register.role, register.transport)
        context.send(worker, wire.Registered(context.config.controller.worker_timeout_s))
