"""Receive slots that workers have granted ahead of time. Handing one to a sender saves the two a message."""

from collections import defaultdict

from msgspec.structs import replace

from disagg_transfer.controller.workers import Outbox, Worker
from disagg_transfer.wire.common import Parcel
from disagg_transfer.wire.peer import Destination, Grant
from disagg_transfer.wire.worker import Offer, Rescind


class AdvanceGrants:
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._offers = defaultdict[Worker, list[Destination]](list)
        self._pushers = defaultdict[Worker, set[Worker]](set)  # other senders may share its host

    def on_offer(self, worker: Worker, offer: Offer) -> None:
        self._offers[worker].append(offer.destination)

    def on_rescind(self, worker: Worker, rescind: Rescind) -> None:
        self._offers.pop(worker, None)

    def on_pushed(self, sender: Worker, receiver: Worker) -> None:
        self._pushers[receiver].add(sender)

    def on_gone(self, worker: Worker) -> None:
        self._offers.pop(worker, None)
        self._pushers.pop(worker, None)
        for senders in self._pushers.values():
            senders.discard(worker)

    def hand_out(self, chunk: Parcel, sender: Worker, receiver: Worker) -> int:
        """The grant that the sender has been given, or 0."""
        offers = self._offers.get(receiver)
        if not offers or chunk.size > offers[-1].size or sender not in self._pushers[receiver]:
            return 0
        if sum(job.arrived_at is None for job in receiver.jobs.values()) > receiver.registration.max_receives:
            return 0
        offer = offers.pop()
        self._outbox.append((sender.peer, Grant(chunk.ticket, replace(offer, size=chunk.size))))
        return offer.grant
