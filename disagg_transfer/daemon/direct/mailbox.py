"""Keeps each directly sent payload under its key until a runner claims it, or hears of its loss."""

import logging
from functools import partial
from typing import Literal

from disagg_transfer.channel.inspection import Inspection
from disagg_transfer.channel.reader import Reader, Readers
from disagg_transfer.channel.runner_checks import RunnerChecks
from disagg_transfer.cores.context import Context, Part
from disagg_transfer.cores.events import Event
from disagg_transfer.cores.states import checked_move
from disagg_transfer.daemon.drain import Drain
from disagg_transfer.daemon.runners.sets import RunnerSets
from disagg_transfer.memory.leases import Leases
from disagg_transfer.memory.slots import Slot, pin, unpin
from disagg_transfer.system.entities import Entity
from disagg_transfer.system.limits import BACKLOG_BYTES, INLINE_BYTES
from disagg_transfer.wire.common import Failure
from disagg_transfer.wire.local import Abandon, Answer, Claimed, Discard, Receive
from disagg_transfer.wire.peer import Offer
from disagg_transfer.wire.worker import Unclaimed

log = logging.getLogger(__name__)

MAX_UNCLAIMED = 4 * BACKLOG_BYTES // INLINE_BYTES  # inline ones take no slot, so the pool does not bound them
_WHILE_CHECKING_S = 0.01  # a `receive` overruns in such steps while a payload that came in time is checked
_WHILE_LOADING_S = 1.0  # a payload outlasts `unclaimed_timeout` in such steps while a runner is loading it

Caller = tuple[int, int]  # a link, and the call on it

DeliveryState = Literal[
    "arriving",
    "landed",  # it has been checked, and waits for its sender's Verdict
    "kept",
    "offered",  # it has answered a `receive`, which may yet be abandoned
    "over",
]
MOVES: dict[DeliveryState, set[DeliveryState]] = {
    "arriving": {"landed", "over"},
    "landed": {"kept", "over"},
    "kept": {"offered", "over"},
    "offered": {"kept", "over"},
    "over": set(),
}


class Delivery(Entity):
    offer: Offer
    state: DeliveryState = "arriving"
    reader: Reader | None = None
    attempts: int = 0
    silent_s: float = 0.0  # how long its sender has been silent while the Verdict is due
    pinned: list[Slot] = []
    offered_to: Caller | None = None

    @property
    def is_acknowledged(self) -> bool:
        return self.state in ("kept", "offered")

    def move(self, state: DeliveryState) -> None:
        self.state = checked_move(MOVES, self.state, state, "a delivery")


class DeliveryEnded(Event):
    delivery: Delivery
    failure: Failure | None  # None if its sender has been told, or is to be told, that it was kept


class Mailbox(Part):
    def __init__(
        self,
        context: Context,
        sets: RunnerSets,
        drain: Drain,
        readers: Readers,
        inspection: Inspection,
        leases: Leases,
        runner_checks: RunnerChecks,
    ) -> None:
        super().__init__(context)
        self._sets = sets
        self._drain = drain
        self._readers = readers
        self._inspection = inspection
        self._leases = leases
        self._runner_checks = runner_checks
        self.deliveries: dict[int, Delivery] = {}  # by id
        self._by_key: dict[str, list[Delivery]] = {}  # a key has several while runners load earlier ones
        self._offered: dict[Caller, Delivery] = {}
        self.receives: dict[Caller, str] = {}  # the key that each waits for
        self._losses: dict[str, Failure] = {}  # by key, until a `receive` hears of it or it is used again

    @property
    def unclaimed_keys(self) -> list[str]:
        kept = [each.offer.key for each in self.deliveries.values() if each.is_acknowledged]
        return [*self._losses, *kept]

    def unclaimed(self, key: str) -> Delivery | None:
        return next((each for each in self._by_key.get(key, ()) if each.state != "offered"), None)

    def claimant(self, key: str) -> Caller | None:
        for caller, wanted in self.receives.items():
            if wanted == key and caller[0] in self._sets.ranks_by_link:
                return caller
        return None

    def add(self, delivery: Delivery) -> None:
        offer = delivery.offer
        self.deliveries[offer.id] = delivery
        self._by_key.setdefault(offer.key, []).append(delivery)
        late = Failure("timed_out", "the payload did not arrive in time")
        self._alarms.set(delivery, self._clock.now + offer.timeout_s, partial(self.end, delivery, late))

    def keep(self, delivery: Delivery) -> None:
        assert delivery.reader
        key = delivery.offer.key
        delivery.move("kept")
        until = self._clock.now + self._me.config.transfer.unclaimed_timeout_s
        self._alarms.set(delivery, until, partial(self._on_unclaimed_too_long, delivery))
        # The runner may want a later payload first, so nothing must count on these slots coming free.
        delivery.pinned = delivery.reader.arrivals[0].slots
        pin(delivery.pinned, self._clock.now)
        self._losses.pop(key, None)
        # Before the sender hears that it is kept, or this daemon could die as the only one that knew.
        self._outbox.tell_controller_first(Unclaimed(key, is_due=True))
        self.offer(delivery)

    def offer(self, delivery: Delivery) -> None:
        """To a runner that waits for it, once it has been checked again if it has waited."""
        caller = self.claimant(delivery.offer.key)
        if delivery.state != "kept" or caller is None:
            return
        assert delivery.reader
        arrival = delivery.reader.arrivals[0]
        if not self._inspection.is_fresh(arrival):
            self._inspection.check_again(arrival)
            return
        delivery.move("offered")
        delivery.offered_to = caller
        self._offered[caller] = delivery
        lease = self._leases.to_read(arrival.slots, arrival.data, [caller[0]])
        self._leases.mark_kept(lease.id)
        self._runner_checks.ask(lease, arrival)
        self._answer(caller, Answer(caller[1], lease))

    def end(self, delivery: Delivery, failure: Failure | None) -> None:
        key = delivery.offer.key
        was_acknowledged = delivery.is_acknowledged
        delivery.move("over")
        del self.deliveries[delivery.offer.id]
        self._by_key[key].remove(delivery)
        if not self._by_key[key]:
            del self._by_key[key]
        if delivery.offered_to:
            del self._offered[delivery.offered_to]
        self._alarms.cancel(delivery)
        unpin(delivery.pinned)
        if delivery.reader:
            self._readers.stop(delivery.reader)
        self._events.post(DeliveryEnded(delivery, None if was_acknowledged else failure))
        if not was_acknowledged:
            self._tell_of_loss(key)  # of the payload that this one was to replace
        elif not any(each.is_acknowledged for each in self._by_key.get(key, ())):
            self._outbox.notify_controller(Unclaimed(key, is_due=False))

    def lose(self, key: str, reason: str) -> None:
        self._losses[key] = Failure("lost", f"the payload with the key {key!r} is lost: {reason}")
        self._outbox.notify_controller(Unclaimed(key, is_due=True))
        if len(self._losses) > MAX_UNCLAIMED:
            self._forget_loss(next(iter(self._losses)))
        self._tell_of_loss(key)

    def on_receive(self, link: int, receive: Receive) -> None:
        caller = (link, receive.call)
        self.receives[caller] = receive.key
        if receive.timeout_s is not None:
            self._alarms.set(caller, self._clock.now + receive.timeout_s, partial(self._time_out, caller))
        if delivery := self.unclaimed(receive.key):
            self.offer(delivery)
        else:
            self._tell_of_loss(receive.key)

    def on_claimed(self, link: int, claimed: Claimed) -> None:
        if delivery := self._offered.get((link, claimed.call)):
            self.end(delivery, None)

    def on_abandon(self, link: int, abandon: Abandon) -> None:
        caller = (link, abandon.call)
        self.receives.pop(caller, None)
        self._alarms.cancel(caller)
        if delivery := self._offered.pop(caller, None):
            delivery.move("kept")
            delivery.offered_to = None
            self.offer(delivery)

    def on_discard(self, link: int, discard: Discard) -> None:
        delivery = self.unclaimed(discard.key)
        if delivery:
            self.end(delivery, Failure("cancelled", f"worker {self._me.origin.worker} discarded the payload"))
        self._forget_loss(discard.key)
        self._outbox.tell_link(link, Answer(discard.call, discarded=delivery is not None))

    def on_link_closed(self, link: int) -> None:
        for own_link, call in list(self._offered):
            if own_link == link:
                self.on_abandon(link, Abandon(call))

    def tick(self) -> None:
        for caller in list(self.receives):
            if caller[0] not in self._sets.ranks_by_link:
                self._answer(caller, Answer(caller[1]))

    def _time_out(self, caller: Caller) -> None:
        delivery = self.unclaimed(self.receives[caller])
        if delivery and delivery.is_acknowledged:
            self._alarms.set(caller, self._clock.now + _WHILE_CHECKING_S, partial(self._time_out, caller))
            self.offer(delivery)
        else:
            self._answer(caller, Answer(caller[1]))

    def _on_unclaimed_too_long(self, delivery: Delivery) -> None:
        if delivery.state == "offered":
            again = partial(self._on_unclaimed_too_long, delivery)
            self._alarms.set(delivery, self._clock.now + _WHILE_LOADING_S, again)
            return
        key = delivery.offer.key
        timeout_s = self._me.config.transfer.unclaimed_timeout_s
        self.end(delivery, None)
        log.warning("nobody claimed the payload %r, so it was dropped", key)
        self._drain.give_up("payloads that nobody claimed")
        self.lose(key, f"nobody claimed it within unclaimed_timeout ({timeout_s:g} s)")

    def _tell_of_loss(self, key: str) -> None:
        if key in self._losses and not self.unclaimed(key) and (caller := self.claimant(key)):
            self._answer(caller, Answer(caller[1], failure=self._losses[key]))
            self._forget_loss(key)

    def _forget_loss(self, key: str) -> None:
        if self._losses.pop(key, None):
            self._outbox.notify_controller(Unclaimed(key, is_due=False))

    def _answer(self, caller: Caller, answer: Answer) -> None:
        del self.receives[caller]
        self._alarms.cancel(caller)
        self._outbox.tell_link(caller[0], answer)
