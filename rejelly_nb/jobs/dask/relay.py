"""A row that runs on a Dask worker, made to look as if it ran here."""

import asyncio
from contextlib import suppress
from time import time
from typing import Any

from rejelly_nb.core.budget.admission import Reservation
from rejelly_nb.core.budget.claim import Claim
from rejelly_nb.core.budget.usage import UsageRecord
from rejelly_nb.core.events.bus import Event
from rejelly_nb.core.events.spans import describe_error, status_of
from rejelly_nb.core.events.types import REJECTED, USAGE
from rejelly_nb.core.runtime.booking import book, new_record, notify
from rejelly_nb.core.runtime.context import in_run
from rejelly_nb.core.runtime.request import reserve
from rejelly_nb.core.values.secrets import scrub
from rejelly_nb.errors import BudgetError
from rejelly_nb.jobs.arguments import Arguments
from rejelly_nb.jobs.dask.link import Envelope, Link
from rejelly_nb.store.row_replies import RowReplies

_CANCEL_SECONDS = 0.8


class Relay:
    """One attempt at a row. It passes the worker's events, claims and replies to the local run."""

    def __init__(self, link: Link, number: int, replies: RowReplies) -> None:
        self.inbox: asyncio.Queue[Envelope | Exception] = asyncio.Queue()
        self._link, self._number, self._replies = link, number, replies
        self._context = in_run("map_agent")
        self._asking: dict[int, asyncio.Task[None]] = {}  # this and `_in_flight` are by request id
        self._in_flight: dict[int, tuple[Claim, Reservation]] = {}
        self._open_spans: dict[str, Event] = {}
        self._booked: dict[tuple[float, str | None], UsageRecord] = {}
        self._over = False

    async def run(self, arguments: Arguments) -> Any:
        trace = self._context.run.span.trace
        stored = self._replies.reload(), self._replies.resuming
        self._link.send("run", self._number, (arguments, stored, trace))
        try:
            return await self._follow()
        except BaseException as error:
            try:
                await self._cancel_row()
            finally:
                self._close_abandoned(error)
            raise

    async def _follow(self) -> Any:
        while True:
            message = await self.inbox.get()
            if isinstance(message, Exception):
                self._over = True
                raise message
            if message.kind == "done":
                self._over = True
                value, error = message.open()
                if error:
                    raise error
                return value
            for kind, value in message.open():
                self._handle(kind, value)

    async def _cancel_row(self) -> None:
        """Cancel the row, and wait a little for the worker to report what it used."""
        if not self._over:
            self._link.send("cancel", self._number)
            with suppress(Exception, asyncio.CancelledError):
                await asyncio.wait_for(self._follow(), _CANCEL_SECONDS)

    def _handle(self, kind: str, value: Any) -> None:
        match kind, value:
            case "event", fields:
                self._relay(Event.from_dict(scrub(fields)))
            case "replay", (method, *arguments):
                getattr(self._replies, method)(*arguments)
            case "admit", (request_id, claim):
                self._asking[request_id] = asyncio.create_task(self._admit(request_id, claim))
            case "settle", (request_id, record):
                self._in_flight.pop(request_id)[1].settle(record)
            case "release", request_id:
                if request_id in self._in_flight:
                    self._in_flight.pop(request_id)[1].release()
                elif asking := self._asking.pop(request_id, None):
                    asking.cancel()

    async def _admit(self, request_id: int, claim: Claim) -> None:
        try:
            self._place_in_job(claim.record)
            reservation = await reserve(self._context, claim)
            self._in_flight[request_id] = claim, reservation
            answer: object = claim.output_tokens, claim.bounded
        except BudgetError as refusal:
            answer = refusal
        del self._asking[request_id]
        self._link.send("admitted", self._number, (request_id, answer))

    def _relay(self, event: Event) -> None:
        if event.type.endswith(":start"):
            self._open_spans[event.trace.span_id] = event
        elif event.type.endswith(":end"):
            self._open_spans.pop(event.trace.span_id, None)
        record = event.data if USAGE.matches(event) else None
        if record:
            self._place_in_job(record)
            self._context.account.book(record)
            self._booked[record["time"], record["request"]] = record
        elif REJECTED.matches(event):
            for booked_at, request in event.data["booked"]:
                self._booked[booked_at, request]["outcome"] = "rejected"
        for sink in self._context.run.span.sinks:
            sink(event)
        if record:
            notify(self._context, record)

    def _place_in_job(self, record: UsageRecord) -> None:
        here = new_record(self._context)
        if record["run_id"] == record["root_id"]:
            record["run_id"] = here["run_id"]
        record["root_id"], record["cell"] = here["root_id"], here["cell"]
        record["notebook"], record["job"] = here["notebook"], here["job"]
        record["attributes"] = here["attributes"] | record["attributes"]

    def _close_abandoned(self, error: BaseException) -> None:
        """Close the requests and spans that a lost or silent worker left open."""
        for asking in self._asking.values():
            asking.cancel()
        for claim, reservation in self._in_flight.values():
            reservation.settle(self._book_lost_call(claim, error))
        ending = {"status": status_of(error), "error": describe_error(error)}
        for start in reversed(list(self._open_spans.values())):
            kind = start.type.removesuffix(":start")
            self._relay(Event(f"{kind}:end", time(), start.agent_id, start.trace, ending))

    def _book_lost_call(self, claim: Claim, error: BaseException) -> UsageRecord:
        record = claim.mark_unconfirmed(claim.record)
        record["status"] = status_of(error)
        book(self._context, record)
        return record
