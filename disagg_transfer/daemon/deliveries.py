"""Payloads that come in for no request: from a runner's `send`, and `doctor`'s probes."""

import logging
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from disagg_transfer.daemon.context import Context
from disagg_transfer.daemon.direct_sends import token_of
from disagg_transfer.daemon.drain import Drain
from disagg_transfer.daemon.inbound import Arrival, Inbound
from disagg_transfer.daemon.layout import SAMPLE_BYTES
from disagg_transfer.daemon.leases import Leases
from disagg_transfer.daemon.ranks import Ranks
from disagg_transfer.daemon.slots import Slot, pin, unpin
from disagg_transfer.limits import BACKLOG_BYTES, INLINE_BYTES
from disagg_transfer.wire.common import Failure
from disagg_transfer.wire.local import Abandon, Answer, Claimed, Discard, Receive
from disagg_transfer.wire.worker import Deliver, Landed, Retry, Settled, Verdict

log = logging.getLogger(__name__)

MAX_UNCLAIMED = 4 * BACKLOG_BYTES // INLINE_BYTES  # inline ones take no slot, so the pool does not bound them

_Caller = tuple[int, int]  # a link, and the call on it


@dataclass(eq=False, slots=True)
class _Delivery:
    """`landed` waits for its sender's Verdict. `offered` has answered a `receive`, which may yet fail."""

    deliver: Deliver
    deadline: float
    state: Literal["arriving", "landed", "kept", "offered"] = "arriving"
    arrival: Arrival | None = None
    attempts: int = 0
    pinned: list[Slot] = field(default_factory=list)
    offered_to: _Caller | None = None

    @property
    def acknowledged(self) -> bool:
        return self.state in ("kept", "offered")


class Deliveries:
    def __init__(
        self, context: Context, ranks: Ranks, inbound: Inbound, leases: Leases, drain: Drain
    ) -> None:
        self._context, self._ranks, self._inbound = context, ranks, inbound
        self._leases, self._drain = leases, drain
        self.open: dict[int, _Delivery] = {}  # by errand
        self._by_key: dict[str | None, list[_Delivery]] = {}  # all but one of a key's have been offered
        self._offers: dict[_Caller, _Delivery] = {}
        self.receives: dict[_Caller, tuple[str, float | None]] = {}  # the key, and the deadline
        self._probe_slot_is_free = True

    @property
    def deadlines(self) -> list[float]:
        return [deadline for _, deadline in self.receives.values() if deadline is not None]

    def on_deliver(self, deliver: Deliver) -> None:
        context = self._context
        if failure := self._objection(deliver):
            context.tell_controller(Settled(deliver.errand, failure))
        else:
            delivery = self.open[deliver.errand] = _Delivery(deliver, context.now + deliver.timeout_s)
            self._by_key.setdefault(deliver.key, []).append(delivery)
            self._fetch(delivery)

    def on_verdict(self, verdict: Verdict) -> None:
        context, delivery = self._context, self.open.get(verdict.errand)
        if delivery and not verdict.keep:
            self._end(delivery, Failure("cancelled", "its sender withdrew the payload"))
        elif delivery and delivery.state == "landed" and delivery.arrival:
            delivery.state, delivery.deadline = (
                "kept",
                context.now + context.config.transfer.unclaimed_timeout_s,
            )
            delivery.pinned = delivery.arrival.slots  # its claim may wait for a later payload
            pin(delivery.pinned, context.now)
            context.tell_controller(Settled(verdict.errand))
            self._check_and_offer(delivery)

    def on_receive(self, link: int, receive: Receive) -> None:
        deadline = None if receive.timeout_s is None else self._context.now + receive.timeout_s
        self.receives[link, receive.call] = receive.key, deadline
        if delivery := self._unclaimed(receive.key):
            self._check_and_offer(delivery)

    def on_claimed(self, link: int, claimed: Claimed) -> None:
        if delivery := self._offers.get((link, claimed.call)):
            self._end(delivery, None)

    def on_abandon(self, link: int, abandon: Abandon) -> None:
        self.receives.pop((link, abandon.call), None)
        if delivery := self._offers.pop((link, abandon.call), None):
            delivery.state, delivery.offered_to = "kept", None
            self._check_and_offer(delivery)

    def on_discard(self, link: int, discard: Discard) -> None:
        if delivery := self._unclaimed(discard.key):
            worker = self._context.origin.worker
            self._end(delivery, Failure("cancelled", f"worker {worker} discarded the payload"))
        self._context.to_links.append((link, Answer(discard.call, discarded=delivery is not None)))

    def on_closed(self, link: int) -> None:
        for caller in [caller for caller in self._offers if caller[0] == link]:
            self.on_abandon(link, Abandon(caller[1]))

    def on_controller_lost(self) -> None:
        for delivery in [delivery for delivery in self.open.values() if not delivery.acknowledged]:
            self._end(delivery, Failure("unreachable", "the connection to the controller was lost"))

    def expire(self) -> None:
        now = self._context.now
        for (link, call), (key, deadline) in list(self.receives.items()):
            being_checked = (delivery := self._unclaimed(key)) and delivery.acknowledged
            if (
                deadline is not None and deadline <= now and not being_checked
            ) or link not in self._ranks.by_link:
                del self.receives[link, call]
                self._context.to_links.append((link, Answer(call)))
        for delivery in [delivery for delivery in self.open.values() if delivery.deadline <= now]:
            if delivery.acknowledged:
                log.warning("nobody claimed the payload %r, so it was dropped", delivery.deliver.key)
                self._drain.give_up("payloads that nobody claimed")
            self._end(delivery, Failure("timed_out", "the payload did not arrive in time"))

    def _unclaimed(self, key: str | None) -> _Delivery | None:
        return next((each for each in self._by_key.get(key, ()) if each.state != "offered"), None)

    def _claimant(self, key: str | None) -> _Caller | None:
        waiting = (caller for caller, (wanted, _) in self.receives.items() if wanted == key)
        return next((caller for caller in waiting if caller[0] in self._ranks.by_link), None)

    def _objection(self, deliver: Deliver) -> Failure | None:
        worker = self._context.origin.worker
        if deliver.key is None:
            return (
                None
                if self._probe_slot_is_free
                else Failure("overloaded", f"{worker} is being probed already")
            )
        if self._ranks.closed:
            return Failure("unreachable", f"worker {worker} is drained")
        if self._unclaimed(deliver.key):
            return Failure(
                "duplicate", f"worker {worker} has an unclaimed payload with the key {deliver.key!r}"
            )
        # Or a steady sender could keep the drain from ending.
        if self._drain.dismissed and not self._claimant(deliver.key):
            return Failure("unreachable", f"worker {worker} is draining")
        if len(self.open) >= MAX_UNCLAIMED:
            return Failure("overloaded", f"worker {worker} has {MAX_UNCLAIMED} unclaimed payloads")
        return None

    def _fetch(self, delivery: _Delivery) -> None:
        context, deliver = self._context, delivery.deliver
        delivery.attempts += 1
        delivery.arrival = Arrival(
            deliver.payload,
            deliver.key or "",
            token_of(deliver.key),
            0,
            0,
            partial(self._on_checked, delivery),
            partial(self._on_failed, delivery),
            is_probe=deliver.key is None,
        )
        if deliver.key is not None:
            self._inbound.start(delivery.arrival)
            return
        self._probe_slot_is_free = False
        offset = context.layout.receive_bytes - SAMPLE_BYTES
        context.memory[context.receive_segment].write(offset, bytes(SAMPLE_BYTES))
        self._inbound.start_in(
            delivery.arrival, Slot(context.receive_segment, offset, SAMPLE_BYTES, self._on_probed)
        )

    def _on_probed(self, slot: Slot) -> None:
        self._probe_slot_is_free = True

    def _on_checked(self, delivery: _Delivery) -> None:
        if delivery.deliver.key is None:
            self._end(delivery, None)
        elif delivery.state == "arriving":
            delivery.state = "landed"
            self._context.tell_controller(Landed(delivery.deliver.errand))
        else:
            self._offer(delivery)

    def _check_and_offer(self, delivery: _Delivery) -> None:
        assert delivery.arrival
        if self._inbound.is_fresh(delivery.arrival):
            self._offer(delivery)
        elif delivery.state == "kept" and self._claimant(delivery.deliver.key):
            self._inbound.check_again(delivery.arrival)

    def _offer(self, delivery: _Delivery) -> None:
        assert delivery.arrival
        if delivery.state == "kept" and (caller := self._claimant(delivery.deliver.key)):
            del self.receives[caller]
            delivery.state, delivery.offered_to, self._offers[caller] = "offered", caller, delivery
            lease = self._leases.to_read(delivery.arrival, [caller[0]])
            self._leases.mark_kept(lease.id)
            self._context.to_links.append((caller[0], Answer(caller[1], lease)))

    def _on_failed(self, delivery: _Delivery, retry: Retry, failure: Failure) -> None:
        again = retry == "charged" and delivery.state == "arriving" and delivery.deliver.key is not None
        if again and delivery.attempts < self._context.config.controller.max_attempts:
            self._fetch(delivery)
            return
        if delivery.state == "kept":
            self._drain.give_up("payloads that were damaged while they waited")
            if caller := self._claimant(delivery.deliver.key):
                del self.receives[caller]
                self._context.to_links.append((caller[0], Answer(caller[1], failure=failure)))
        self._end(delivery, failure)

    def _end(self, delivery: _Delivery, failure: Failure | None) -> None:
        deliver = delivery.deliver
        if self.open.pop(deliver.errand, None) is None:
            return
        self._by_key[deliver.key].remove(delivery)
        if not self._by_key[deliver.key]:
            del self._by_key[deliver.key]
        if delivery.offered_to:
            del self._offers[delivery.offered_to]
        unpin(delivery.pinned)
        if not delivery.acknowledged:
            self._context.tell_controller(Settled(deliver.errand, failure))
        if delivery.arrival:
            self._inbound.close(delivery.arrival)
