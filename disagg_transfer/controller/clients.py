"""Clients: admitting their requests, and holding the large inputs and results that pass through.

The controller stores these whole, so that a slow client never occupies a worker's pool. Inputs and
results have a budget each, so that a buffer full of inputs cannot block the results that would empty it.
"""

import logging
from collections.abc import Hashable

from disagg_transfer.canary.checksums import BlockHasher
from disagg_transfer.canary.seal import check_whole
from disagg_transfer.config.values import format_size
from disagg_transfer.controller.context import Context
from disagg_transfer.controller.records import Client, Held, Request
from disagg_transfer.controller.scheduler import Scheduler
from disagg_transfer.controller.states import TRANSITIONS
from disagg_transfer.limits import BACKLOG_BYTES, INLINE_BYTES
from disagg_transfer.wire import client as wire
from disagg_transfer.wire.common import PROTOCOL_VERSION, Chunk, Failure, Fetch, Parcel, Refused, Stranger
from disagg_transfer.wire.downloads import Download, Downloads

log = logging.getLogger(__name__)

STALLED_AFTER_S = 30.0


class Clients:
    def __init__(self, context: Context, scheduler: Scheduler) -> None:
        self._context, self._scheduler = context, scheduler
        self._budget_bytes = context.config.controller.buffer_bytes
        self.by_peer: dict[Hashable, Client] = {}
        self.input_bytes = self.result_bytes = 0
        self._awaiting_room: dict[Request, None] = {}
        self._collecting: dict[Request, Held] = {}
        self._results: dict[bytes, Held] = {}  # by ticket
        scheduler.on_result, scheduler.on_finished = self._on_result, self._on_finished
        scheduler.on_start = self._forget_result

    def on_hello(self, peer: Hashable, hello: wire.Hello) -> None:
        context, config = self._context, self._context.config
        if hello.version != PROTOCOL_VERSION:
            reason = f"the client speaks protocol {hello.version} and the controller {PROTOCOL_VERSION}"
            context.outbox.append((peer, Refused(reason)))
            return
        if earlier := self.by_peer.get(peer):
            self.lose(earlier)
        client = self.by_peer[peer] = Client(peer, Downloads(lambda fetch: context.send(client, fetch)))
        welcome = wire.Welcome(
            pipeline=config.name,
            roles=context.roles,
            request_timeout_s=config.controller.request_timeout_s,
            max_attempts=config.controller.max_attempts,
            canary_mode=config.canary.mode,
            canary_checksum=config.canary.checksum,
        )
        context.send(client, welcome)

    def on_submit(self, client: Client, submit: wire.Submit) -> None:
        known = self._scheduler.ledger.by_id_and_token.get((submit.request_id, submit.token))
        if (
            known
            and client.requests.get(submit.token, known) is known
            and self._attach(client, known, submit)
        ):
            return
        if refusal := self._refusal(client, submit):
            self._context.send(client, wire.Failed(submit.token, refusal))
            return
        request = self._admit(client, submit)
        if submit.payload.data is not None:
            self._accept(request)
            return
        held = request.held_input = Held.of_size(submit.payload.ticket, submit.payload.size)

        def uploaded(whole: bool) -> None:
            request.download = None
            if whole:
                self._accept(request)
            else:
                self._scheduler.finish(
                    request, Failure("payload", "the client did not send all of its input")
                )

        self._download(
            request, client.downloads, Download(held.ticket, submit.payload.size, held.write, uploaded)
        )

    def on_withdraw(self, client: Client, message: wire.Withdraw | wire.Reject) -> None:
        if request := client.requests.get(message.token):
            self._scheduler.finish(request, Failure("cancelled", "the request was cancelled by its client"))
        if held := client.results.pop(message.token, None):
            self._free_result(held)

    def on_chunk(self, client: Client, chunk: Chunk) -> None:
        client.stalled_s = 0.0
        client.downloads.on_chunk(chunk)

    def on_fetch(self, client: Client, fetch: Fetch) -> None:
        client.stalled_s = 0.0
        self._context.send(client, _chunk_of(self._results.get(fetch.ticket), fetch))

    def input_chunk(self, fetch: Fetch) -> Chunk:
        request = self._scheduler.inputs.get(fetch.ticket)
        return _chunk_of(request.held_input if request else None, fetch)

    def lose(self, client: Client, failure: Failure | None = None) -> None:
        """Ends what a client had open. Without a failure, submitting again runs it again."""
        del self.by_peer[client.peer]
        # Last first, so that ending one does not hand its place to the next.
        for request in reversed(list(client.requests.values())):
            request.client, request.abandoned = None, failure is None
            self._scheduler.finish(request, failure or Failure("cancelled", "its client went away"))
        for held in client.results.values():
            self._free_result(held)

    def on_backlog_full(self, client: Client) -> None:
        message = f"the client fell more than {format_size(BACKLOG_BYTES)} behind in reading"
        self.lose(client, Failure("overloaded", message))
        self._context.send(client, Stranger())

    def tick(self, elapsed_s: float) -> None:
        for client in list(self.by_peer.values()):
            client.stalled_s = client.stalled_s + elapsed_s if client.results or client.downloads else 0.0
            if client.stalled_s > STALLED_AFTER_S:
                log.warning("giving up a client that stopped in the middle of a large payload")
                self.lose(client)
                self._context.send(client, Stranger())

    def _attach(self, client: Client, request: Request, submit: wire.Submit) -> bool:
        """A client is back on a new connection. False if the request must run anew."""
        if request.state == "pending":
            assert request.client
            del request.client.requests[request.token]
            request.client, request.abandoned = None, True
            self._scheduler.finish(request, Failure("cancelled", "its client connected again"))
        if not TRANSITIONS[request.state]:
            if request.failure is None or request.abandoned:
                return False
            self._context.send(client, wire.Failed(request.token, request.failure))
            return True
        moved = request.client is not client
        if request.client:
            del request.client.requests[request.token]
        request.client, client.requests[request.token] = client, request
        if submit.watch:
            self._context.send(client, wire.Accepted(request.token))
        if moved and request.emitted:  # some of its events may have gone down with the old connection
            self._scheduler.start(request)
        return True

    def _refusal(self, client: Client, submit: wire.Submit) -> Failure | None:
        limit, size = self._context.config.controller.max_requests, _charge(submit)
        # Newcomers must not take the place or the id of a request that was accepted before a restart.
        ledger, allowance = self._scheduler.ledger, 2 if submit.resubmitted else 1
        id_is_taken = submit.request_id in ledger.active_by_id and not submit.resubmitted
        if id_is_taken or submit.token in client.requests:
            return Failure("duplicate", f"an active request already has the id {submit.request_id!r}")
        if self._context.closing:
            return Failure("unreachable", "the pipeline is shutting down")
        if submit.payload.origin:
            return Failure("payload", "a client's payload cannot have an `origin`")
        if submit.payload.size > self._budget_bytes:
            return self._too_large("an input", submit.payload.size)
        if ledger.active >= allowance * limit:
            return Failure("overloaded", f"{limit} requests are active, which is controller.max_requests")
        if self.input_bytes and self.input_bytes + size > allowance * self._budget_bytes:
            budget = format_size(self._budget_bytes)
            return Failure("overloaded", f"the inputs of active requests fill controller.buffer ({budget})")
        return None

    def _too_large(self, what: str, size: int) -> Failure:
        budget = format_size(self._budget_bytes)
        return Failure(
            "payload", f"{what} of {format_size(size)} is larger than controller.buffer ({budget})"
        )

    def _admit(self, client: Client, submit: wire.Submit) -> Request:
        context, settings = self._context, self._context.config.controller
        request = client.requests[submit.token] = Request(
            token=submit.token,
            id=submit.request_id,
            client=client,
            watch=submit.watch,
            params=submit.params,
            input=submit.payload,
            max_attempts=submit.max_attempts or settings.max_attempts,
            deadline=context.now
            + (settings.request_timeout_s if submit.timeout_s is None else submit.timeout_s),
            number=context.new_id(),
            history=[("pending", 0, context.now)],
            attempts=[0] * len(context.roles),
            charges=[0] * len(context.roles),
            charged_bytes=_charge(submit),
        )
        self.input_bytes += request.charged_bytes
        self._scheduler.ledger.add(request)
        return request

    def _accept(self, request: Request) -> None:
        if request.watch and request.client:
            self._context.send(request.client, wire.Accepted(request.token))
        self._scheduler.start(request)

    def _download(self, request: Request, downloads: Downloads, download: Download) -> None:
        request.download = downloads, download
        downloads.start(download)

    def _on_result(self, request: Request) -> None:
        assert request.payload
        if request.payload.data is not None:
            self._scheduler.finish(request, None)
        elif request.payload.size > self._budget_bytes:
            self._scheduler.finish(request, self._too_large("a result", request.payload.size))
        else:
            self._awaiting_room[request] = None
            self._collect_results()

    def _collect_results(self) -> None:
        while self._awaiting_room:
            request = next(iter(self._awaiting_room))
            assert request.payload
            if self.result_bytes + request.payload.size > self._budget_bytes:
                return
            del self._awaiting_room[request]
            if request.source:
                self._collect(request, request.payload, request.source.downloads)

    def _collect(self, request: Request, payload: Parcel, downloads: Downloads) -> None:
        held = self._collecting[request] = Held.of_size(self._context.random.randbytes(16), payload.size)
        self.result_bytes += payload.size

        # The client checks it too, but a client's word must not take a worker out of rotation.
        seal = payload.seal if self._context.config.canary.mode == "raise" else None
        hasher = BlockHasher()

        def write(offset: int, data: bytes) -> None:
            held.write(offset, data)
            if seal and not seal.sampled:
                hasher.update(data)

        def collected(whole: bool) -> None:
            request.download = None
            if not whole:
                self._scheduler.start(request)
            elif violation := check_whole(
                seal, held.memory, request.token, request.hop + 1, hasher.checksums()
            ):
                self._scheduler.on_bad_result(request, violation)
            else:
                self._scheduler.finish(request, None)

        self._download(request, downloads, Download(payload.ticket, payload.size, write, collected))

    def _on_finished(self, request: Request) -> None:
        self.input_bytes -= request.charged_bytes
        if client := request.client:
            del client.requests[request.token]
            if request.failure:
                self._context.send(client, wire.Failed(request.token, request.failure))
            else:
                self._send_result(client, request)
        self._forget_result(request)

    def _send_result(self, client: Client, request: Request) -> None:
        payload = request.payload
        assert payload and request.producer
        if held := self._collecting.pop(request, None):
            if unfetched := client.results.get(request.token):
                self._free_result(unfetched)
            client.results[request.token] = self._results[held.ticket] = held
            payload = Parcel(payload.size, payload.seal, ticket=held.ticket)
        attempts = {role: n for role, n in zip(self._context.roles, request.attempts, strict=True) if n > 1}
        self._context.send(client, wire.Result(request.token, payload, request.producer.name, attempts))

    def _forget_result(self, request: Request) -> None:
        if request in self._awaiting_room:
            del self._awaiting_room[request]
            self._collect_results()
        if held := self._collecting.pop(request, None):
            self._free_result(held)

    def _free_result(self, held: Held) -> None:
        self._results.pop(held.ticket, None)
        self.result_bytes -= len(held.memory)
        self._collect_results()


def _charge(submit: wire.Submit) -> int:
    """What a request may hold here: its input, its params, and one inline payload between roles."""
    return submit.payload.size + len(submit.params) + INLINE_BYTES


def _chunk_of(held: Held | None, fetch: Fetch) -> Chunk:
    return Chunk(held.memory[fetch.offset : fetch.offset + fetch.size] if held else b"")
