"""The steps of every model request: reserve room under the caps, send it, and book its usage."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from rejelly_nb.core.budget.admission import Reservation
from rejelly_nb.core.budget.claim import Claim
from rejelly_nb.core.budget.usage import CallOutcome, Usage, UsageRecord
from rejelly_nb.core.events.spans import OpenSpan, current_span, note_wait, status_of
from rejelly_nb.core.events.types import MODEL_CALL, ModelCallStart
from rejelly_nb.core.llm.adapter import ModelAdapter, cost_of, model_name
from rejelly_nb.core.runtime.booking import book, new_record, notify
from rejelly_nb.core.runtime.context import Context
from rejelly_nb.core.runtime.host import host
from rejelly_nb.core.runtime.rates import rates_of
from rejelly_nb.core.values.json import digest, dumps
from rejelly_nb.errors import ModelError, RateLimitError, RealModelForbiddenError

T = TypeVar("T")

_FIRST_BACKOFF_SECONDS = 0.25
_LONGEST_WAIT_SECONDS = 60.0
_MAX_DOUBLINGS = 10
_jitter = random.SystemRandom()  # leaves a user's seeded generator alone
_enclosing: ContextVar["Attempts | None"] = ContextVar("rejelly_attempts", default=None)


class Attempts:
    """The requests that it takes to get one result. `records` are those of the latest attempt."""

    # A turn sets these: its replay address, what tells its request from others, and the digests
    # of its history.
    address = ""
    request: str | None = None
    digests: Sequence[str] = ()

    def __init__(self, context: Context, turn: int | None = None) -> None:
        self.context, self.turn = context, turn
        self.number = 0
        self.records: list[UsageRecord] = []
        self.open_requests = 0
        self._outer = _enclosing.get()

    @property
    def depth(self) -> int:
        """How many open requests may be waiting for a new one, as when middleware asks a judge."""
        return self.open_requests + (self._outer.depth if self._outer else 0)

    async def until_success(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Call `attempt`, and retry as often as each `ModelError` allows.

        The caller calls `notify` once it has stored the result, since a listener may raise.
        """
        retries: _Retries | None = None
        while True:
            self.number, self.records = self.number + 1, []
            self.context.check_alive()
            _enclosing.set(self)
            try:
                return await attempt()
            except Exception as error:
                self.notify()
                retries = retries or _Retries()
                if not isinstance(error, ModelError) or (wait := retries.wait_after(error)) is None:
                    raise
                note_wait(wait, f"another attempt, after {type(error).__name__}")
            except BaseException:
                with suppress(Exception):  # a listener's error must not replace a cancellation
                    self.notify()
                raise
            finally:
                _enclosing.set(self._outer)
            await asyncio.sleep(wait)

    def notify(self) -> None:
        for record in self.records:
            notify(self.context, record)


class _Retries:
    """Each kind of error has its own count of retries."""

    def __init__(self) -> None:
        self._failures: dict[type, int] = {}
        self._progress = self._turns_missed = 0

    def wait_after(self, error: ModelError) -> float | None:
        """The seconds until the next attempt, or None if there is to be none."""
        failed = doublings = self._failures.get(type(error), 0)
        if isinstance(error, RateLimitError):
            if error.progress > self._progress:
                failed = 0
            # While nobody is answered, the pauses grow faster, so as to outlast a minute's limit.
            doublings = min(self._turns_missed + failed, _MAX_DOUBLINGS)
            self._progress, self._turns_missed = error.progress, self._turns_missed + 1
        self._failures[type(error)] = failed + 1
        return _wait_after(error, doublings) if failed < error.retries else None


def _wait_after(error: ModelError, doublings: int) -> float:
    if error.retry_after is not None:
        return min(error.retry_after, _LONGEST_WAIT_SECONDS)
    longest = min(_FIRST_BACKOFF_SECONDS * 2.0**doublings, _LONGEST_WAIT_SECONDS)
    return _jitter.uniform(longest / 2, longest)


@dataclass(slots=True)
class Used:
    """What a request used. `usage` is None if nothing can have been billed."""

    usage: Usage | None = None
    estimated: bool = False
    duration_s: float | None = None
    ttft_s: float | None = None
    outcome: CallOutcome = "accepted"  # unless the request failed
    details: dict[str, Any] | None = None


class Request:
    """One request to one model: `await reserve(...)`, send it, and then always `finish(...)`.

    If `max_tokens` is set after reserving, a cap relies on the reply being no longer.
    """

    __slots__ = (
        "_attempts",
        "_claim",
        "_outer_span",
        "_reservation",
        "max_tokens",
        "model",
        "span",
    )
    unit: str | None = None  # of its usage record, if it is not a chat request

    def __init__(self, attempts: Attempts, model: ModelAdapter) -> None:
        self._attempts, self.model = attempts, model
        self.max_tokens: int | None = None
        self._claim: Claim | None = None
        self._reservation: Reservation | None = None

    def first_record(self, usage: Usage) -> UsageRecord:
        """What a claim books if nothing is heard of the request after it was sent."""
        context, model = self._attempts.context, self.model
        record = new_record(context, model, usage, self._attempts.turn)
        record["costs"], record["status"] = cost_of(model, usage), "cancelled"
        record["unit"], record["outcome"] = self.unit, "failed"
        version = context.invocation.config.version if context.invocation else ""
        record["details"] = {"variant": digest(dumps([version, model.fingerprint()]))[:12]}
        return record

    async def reserve(self, worst_case: Callable[[], Claim] | None) -> None:
        """Wait for room under every cap, and open the request's span."""
        context, model = self._attempts.context, self.model
        if not host.real_models_allowed and model.provider != "mock":
            raise RealModelForbiddenError(
                f"{model_name(model)} was called while real models are forbidden. Use a MockModel."
            )
        start: ModelCallStart = {
            "provider": model.provider,
            "model": model.id,
            "attempt": self._attempts.number,
        }
        # A notebook always makes a claim, and so knows its replies' lengths when it gets a cap.
        if worst_case and (host.session or context.account.needs_claims()):
            claim = self._claim = worst_case()
            claim.depth = self._attempts.depth
            self._reservation = await self._admit(claim)
            if claim.bounded or claim.has_own_limit:
                start["reserved_nano_usd"] = claim.price(claim.output_tokens)
            if claim.bounded:
                self.max_tokens = start["max_tokens"] = claim.output_tokens
        if worst_case and context.is_cancelled():
            if self._reservation:
                self._reservation.release()
            await asyncio.sleep(0)  # the run's own cancellation usually arrives here
            raise asyncio.CancelledError
        # This can't be a `with` block, since middleware may finish a stream in another task.
        self._outer_span, self.span = current_span.get(), OpenSpan(MODEL_CALL, start)
        current_span.set(self.span)
        self._attempts.open_requests += 1
        self.span.begin()

    def _admit(self, claim: Claim) -> Awaitable[Reservation]:
        return reserve(self._attempts.context, claim)

    def finish(self, used: Used, error: BaseException | None) -> None:
        """Book the request as the model that served it, and give back the room that it held."""
        context = self._attempts.context
        record = new_record(context, self.model, used.usage or Usage(), self._attempts.turn)
        record["status"], record["estimated"] = status_of(error), used.estimated
        record["duration_s"], record["ttft_s"] = used.duration_s, used.ttft_s
        record["unit"], record["request"] = self.unit, self._attempts.request
        record["outcome"] = "failed" if error else used.outcome
        if used.details:
            record["details"] = (record["details"] or {}) | used.details
        if isinstance(error, ModelError) and error.status:
            self.span.result["http_status"] = error.status
        current_span.set(self.span)
        try:
            if used.usage:
                record["costs"] = cost_of(self.model, used.usage)
                record["rates"] = rates_of(self.model) if record["costs"] else None
        # A user's `calculate_cost` failed, but the tokens were used and must be booked.
        except BaseException as failure:
            record["costs"], error = None, failure
            raise
        finally:
            if self._claim and used.estimated:
                record = self._claim.mark_unconfirmed(record)
            elif self._claim:
                own, claimed = record["details"], self._claim.record["details"] or {}
                record["details"] = claimed | own if own else claimed
            book(context, record)
            self._attempts.records.append(record)
            self._end_span(error)
            if self._reservation:
                self._reservation.settle(record)

    def _end_span(self, error: BaseException | None) -> None:
        self._attempts.open_requests -= 1
        self.span.end(error)
        current_span.set(self._outer_span)


def reserve(context: Context, claim: Claim) -> Awaitable[Reservation]:
    """Take a claim through every cap and gate, with what is known of its agent's replies."""
    claim.lengths = host.reply_lengths(claim.record)
    return context.account.reserve(claim)
