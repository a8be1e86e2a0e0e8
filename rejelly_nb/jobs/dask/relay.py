"""A row that runs on a Dask worker, made to look as if it ran here."""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress
from time import time
from typing import Any

from rejelly_nb.core.budget.admission import Claim
from rejelly_nb.core.budget.usage import UsageRecord
from rejelly_nb.core.events.bus import Event
from rejelly_nb.core.events.spans import describe_error, status_of
from rejelly_nb.core.events.types import USAGE
from rejelly_nb.core.runtime.booking import book, new_record, notify
from rejelly_nb.core.runtime.context import in_run
from rejelly_nb.core.values.secrets import scrub
from rejelly_nb.errors import BudgetError
from rejelly_nb.jobs.dask.link import Link, Message
from rejelly_nb.store.journal import RowReplies

_SECONDS_TO_WIND_DOWN = 0.8


class Relay:
    """One try at a row. Its events, usage, claims and replies go through the row's own run."""

    def __init__(self, link: Link, number: int, replies: RowReplies) -> None:
        self.inbox: asyncio.Queue[Message | Exception] = asyncio.Queue()
        self._link, self._number, self._replies = link, number, replies
        self._context = in_run("map_agent")
        self._claims: dict[int, tuple[Claim, asyncio.Task[None]]] = {}
        self._open_spans: dict[str, Event] = {}
        self._over = False

    async def run(self, arguments: dict[str, Any]) -> Any:
        trace = self._context.run.span.trace
        self._link.send("run", self._number, (arguments, self._replies.reload(), trace))
        try:
            return await self._follow()
        except BaseException as error:
            try:
                await self._wind_down()
            finally:
                self._write_off(error)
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
            self._handle(message.kind, message.open())

    async def _wind_down(self) -> None:
        """Cancel the row, and hear what it used."""
        if not self._over:
            self._link.send("cancel", self._number)
            with suppress(Exception, asyncio.CancelledError):
                await asyncio.wait_for(self._follow(), _SECONDS_TO_WIND_DOWN)

    def _handle(self, kind: str, value: Any) -> None:
        match kind, value:
            case "event", fields:
                self._relay(Event.from_dict(scrub(fields)))
            case "replay", (method, *arguments):
                getattr(self._replies, method)(*arguments)
            case "admit", (ticket, model, prompt_tokens, prices):
                claim = Claim(model, prompt_tokens, max(prices), min(prices), _line(prices))
                self._claims[ticket] = claim, asyncio.create_task(self._admit(ticket, claim))
            case "release", ticket:
                claim, admission = self._claims.pop(ticket)
                admission.cancel()
                admission.add_done_callback(lambda _: claim.release())

    async def _admit(self, ticket: int, claim: Claim) -> None:
        try:
            for account in self._context.account.capped():
                await account.admit(claim)
            answer: object = claim.output_tokens, claim.bounded
        except BudgetError as refusal:
            answer = refusal
        self._link.send("admitted", self._number, (ticket, answer))

    def _relay(self, event: Event) -> None:
        if event.type.endswith(":start"):
            self._open_spans[event.trace.span_id] = event
        elif event.type.endswith(":end"):
            self._open_spans.pop(event.trace.span_id, None)
        record = event.data if USAGE.matches(event) else None
        if record:
            self._rehome(record)
            self._context.account.book(record)
        for sink in self._context.run.span.sinks:
            sink(event)
        if record:
            notify(self._context, record)

    def _rehome(self, record: UsageRecord) -> None:
        here = new_record(self._context, record["type"])
        if record["run_id"] == record["root_id"]:
            record["run_id"] = here["run_id"]
        record["root_id"], record["cell"] = here["root_id"], here["cell"]
        record["attributes"] = here["attributes"] | record["attributes"]

    def _write_off(self, error: BaseException) -> None:
        """Settle what a worker that is no longer heard has left open."""
        for claim, admission in self._claims.values():
            if admission.done() and claim.holds and not admission.cancelled():
                self._book_lost_call(claim, error)
            admission.cancel()
            admission.add_done_callback(lambda _, claim=claim: claim.release())  # type: ignore[misc]
        ending = {"status": status_of(error), "error": describe_error(error)}
        for start in reversed(list(self._open_spans.values())):
            kind = start.type.removesuffix(":start")
            self._relay(Event(f"{kind}:end", time(), start.agent_id, start.trace, ending))

    def _book_lost_call(self, claim: Claim, error: BaseException) -> None:
        """The ledger gets an estimate, and every cap counts the call's worst case."""
        record = new_record(self._context, "model")
        provider, _, model = claim.model.partition(":")
        record["provider"], record["model"] = provider, model or provider
        record["prompt_tokens"], record["estimated"] = claim.prompt_tokens, True
        least, worst = claim.price(claim.least_output), claim.price(claim.output_tokens)
        record["costs"] = None if least is None else {"nano_usd": least}
        record["status"] = status_of(error)
        for account in self._context.account.chain:
            account.spent[0] += (worst or 0) - (least or 0)
        book(self._context, record)


def _line(prices: dict[int, int | None]) -> Callable[[int], int | None]:
    """The price of any output bound, from those of the least and the most."""
    (least, low), (most, high) = min(prices.items()), max(prices.items())

    def price(bound: int) -> int | None:
        if low is None or high is None or bound == most:
            return high
        return low + math.ceil((high - low) * (bound - least) / (most - least))

    return price
