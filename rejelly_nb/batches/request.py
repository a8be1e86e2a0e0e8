"""A chat request that waits in a batch. It is reserved and booked like any other."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from time import perf_counter
from typing import Protocol

from rejelly_nb.batches.api import Result
from rejelly_nb.batches.pool import Signal, current_row
from rejelly_nb.batches.tickets import Ticket
from rejelly_nb.core.budget.admission import Reservation, Reservations
from rejelly_nb.core.budget.claim import Claim
from rejelly_nb.core.budget.usage import Usage, nano_usd, unconfirmed_in
from rejelly_nb.core.events.spans import current_span
from rejelly_nb.core.llm.adapter import cost_of, model_name
from rejelly_nb.core.llm.events import ModelEvent, Note, Queued
from rejelly_nb.core.llm.messages import Message
from rejelly_nb.core.llm.options import StreamOptions
from rejelly_nb.core.llm.reply import Reply
from rejelly_nb.core.prompting.chat_request import ChatRequest
from rejelly_nb.core.runtime.booking import book, new_record
from rejelly_nb.core.runtime.host import host
from rejelly_nb.core.runtime.replay import relative_key
from rejelly_nb.core.runtime.request import Attempts, Used
from rejelly_nb.core.values.convert import to_plain
from rejelly_nb.core.values.json import dumps
from rejelly_nb.errors import ModelError, RequestAdjustedError
from rejelly_nb.models.http.errors import ServerFault
from rejelly_nb.models.remote.batched import BatchedModel
from rejelly_nb.models.remote.negotiation import WireRequest
from rejelly_nb.models.remote.prompt_cache import CachePlan
from rejelly_nb.store.batches import StoredRequest, origin_of

RETRIES = 2  # fewer than usual, since each may take a day
QUEUE_IS_FULL = "token_limit_exceeded"
_MOST_RESENDS = 20  # of a request that was never run, and so cost nothing


class Desk(Protocol):
    """Where a request is handed in."""

    cancels: bool

    def claim_key(self, request: "BatchRequest", identity: bytes) -> Ticket | None:
        """Give the request its `key`, and return its ticket if it has been sent before."""

    def gather(self, request: "BatchRequest") -> None: ...

    def note_end(self, request: "BatchRequest", is_answered: bool) -> None: ...


class BatchRequest(ChatRequest):
    """`ticket` is set once it is in a batch, which an earlier run of the job may have sent."""

    model: BatchedModel
    wire: WireRequest
    key = salt = ""
    ticket: Ticket | None = None
    _plan: CachePlan | None = None
    _result: Result | None = None

    def __init__(
        self,
        desk: Desk,
        attempts: Attempts,
        model: BatchedModel,
        messages: Sequence[Message],
        options: StreamOptions,
        may_call_others: bool,
    ) -> None:
        super().__init__(attempts, model, messages, options, may_call_others)
        self._desk, self._arrived, self.is_open = desk, Signal(), True
        self.position = current_row.get().position

    def _identity(self) -> bytes:
        """What is the same each time that the row makes this request, and for no other."""
        replay, model, options = self._attempts.context.run.replay, self.model, self.options
        address = relative_key(self._attempts.address, replay.depth if replay else 0)
        extra = to_plain(options.additional_options)
        # Middleware may have changed the request since its address was made.
        sent = [self.messages, options.tools, options.schema, options.tool_choice, extra]
        return dumps([address, model.fingerprint(True), model.behaviour, self._own_limit, sent])

    async def open(self, cut_at: int | None, shown: Reply | None = None) -> None:
        self.ticket = self._desk.claim_key(self, self._identity())
        try:
            if self.ticket:
                self.ticket.wake = self._arrived.send
            elif self._desk.cancels:
                raise asyncio.CancelledError
            await super().open(cut_at, shown)
        except BaseException:
            self._leave(is_answered=False)
            raise

    def worst_case(self, cut_at: int | None) -> Claim:
        claim = super().worst_case(cut_at)
        claim.in_batch = True
        return claim

    async def _admit(self, claim: Claim) -> Reservation:
        if not self.ticket:
            return await super()._admit(claim)
        # It has been sent, so it is too late for a cap to refuse it or to choose its bound.
        self.ticket.take_room()
        if bound := self.ticket.stored.bound:
            claim.output_tokens, claim.bounded = bound, True
        claim.lengths = host.reply_lengths(claim.record)
        return Reservations([claim.lengths.expect()])

    async def stream(self) -> AsyncIterator[ModelEvent]:
        yield Queued(True)  # and so it stays, as the time in a batch says nothing of the model
        self.wire = wire = self.model.prepare(self.messages, self.options)
        if wire.schema_mode:
            yield Note({"schema_mode": wire.schema_mode})
        if wire.schema_mode or wire.messages is not self.messages:
            yield wire.as_sent()
        if not self.ticket:
            self._plan = self.model.plan_cache(wire, self.options)
            self._desk.gather(self)
        result = await self._wait()
        if self.ticket and (id := self.ticket.tickets.batch.stored.id):
            yield Note({"batch": id})
        for event in self._events_of(result):
            yield event

    async def _wait(self) -> Result:
        began = perf_counter()
        if not (self.ticket and self.ticket.tickets.batch.has_ended):
            await current_row.get().wait(self._arrived)
        self._attempts.context.account.note_wait(began, perf_counter())
        if self.ticket:
            batch = self.ticket.tickets.batch
            self._result = batch.result_of(self.key)
            self.wire.api = batch.api
        assert self._result
        return self._result

    def body(self) -> dict[str, object]:
        """Call once the whole wave is known, so that what its prompts share is marked."""
        self.wire.marks = self._plan.choose_for_batch() if self._plan else None
        return self.model.body_of(self.wire)

    def as_stored(self, token: str) -> StoredRequest:
        assert self._claim
        record = self._claim.record
        nano, tokens, _ = unconfirmed_in(self._claim.mark_unconfirmed(record))
        origin = origin_of(record)
        return StoredRequest(token, self.key, self.salt, self.max_tokens, nano, tokens, origin)

    def put_in(self, ticket: Ticket) -> None:
        self.ticket, self._plan, ticket.wake = ticket, None, self._arrived.send

    def refuse(self, result: Result) -> None:
        """End it without sending it."""
        self._result = result
        self._arrived.send()

    def _events_of(self, result: Result) -> Iterator[ModelEvent]:
        name, retries = model_name(self.model), min(self.model.retries, RETRIES)
        if result.ending == "answered":
            yield from self.model.read(self.wire, result.body)
        elif result.ending == "cancelled":
            raise asyncio.CancelledError
        elif result.ending == "unsent":
            message = "The request is sent again, since its batch never reached the provider."
            raise RequestAdjustedError(message, retries=_MOST_RESENDS, retry_after=0)
        elif result.ending == "failed":
            raise self._failure(ServerFault(result.body, result.status), retries)
        else:
            is_lost = result.ending == "lost"
            what = "has no result for" if is_lost else "expired before it ran"
            message = f"The batch of {name} {what} this request. Run the job again to resend it."
            raise ModelError(message, retries=retries, retry_after=0, billable=is_lost)

    def _failure(self, fault: ServerFault, retries: int) -> ModelError:
        if QUEUE_IS_FULL in fault.code and self.ticket and self.ticket.tickets.batch.may_shrink:
            message = f"The request is sent again in a smaller batch: {fault.message}"
            return RequestAdjustedError(message, retries=_MOST_RESENDS, retry_after=0)
        error = self.model.explain(fault, self.wire)
        if not isinstance(error, RequestAdjustedError):
            error.retries, error.retry_after = min(error.retries, retries), 0
            error.billable = False  # neither provider charges for a request that failed
        return error

    def finish(self, used: Used, error: BaseException | None) -> None:
        ticket, result = self.ticket, self._result
        try:
            if result is None or result.ending in ("cancelled", "unsent"):
                self._withdraw(error)
            elif ticket and ticket.is_booked:
                self._book_as_reused(used.usage or Usage(), error)
            else:
                if ticket:
                    # Middleware may wait for hours more before the reply is stored.
                    ticket.note_booking(keep=self._may_call_others and not error)
                super().finish(used, error)
        finally:
            self._leave(is_answered=not error)
        if self._desk.cancels and self.reply.calls:  # the reply is stored, but no tool should run
            self._attempts.context.run.run.cancel()

    def _withdraw(self, error: BaseException | None) -> None:
        """Nothing is booked: it has cost nothing, or else it is still out and keeps its room."""
        if self.ticket and self._result:
            self.ticket.note_booking(keep=False)
        elif self.ticket:
            self.ticket.take_room()
        self._end_unbooked(error)

    def _book_as_reused(self, usage: Usage, error: BaseException | None) -> None:
        assert self.ticket
        self.ticket.note_booking(keep=self._may_call_others and not error)
        context, costs = self._attempts.context, cost_of(self.model, usage)
        record = new_record(context, self.model, usage, self._attempts.turn)
        record["reused"], record["saved_nano_usd"] = True, nano_usd(costs) if costs else None
        current_span.set(self.span)
        book(context, record)
        self._attempts.records.append(record)
        self._end_unbooked(error)

    def _end_unbooked(self, error: BaseException | None) -> None:
        self._end_span(error)
        if self._reservation:
            self._reservation.release()

    def _leave(self, is_answered: bool) -> None:
        self.is_open = False
        if ticket := self.ticket:
            ticket.wake = None
            if ticket.is_booked:
                ticket.give_room_back()
            else:
                ticket.tickets.is_swept = False
        self._desk.note_end(self, is_answered)
