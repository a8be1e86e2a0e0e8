"""Getting one whole reply from a model: caps, attempts, and a ledger row for each."""

import asyncio
import random
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from time import perf_counter
from typing import cast

from rejelly_nb.core.budget.admission import Claim
from rejelly_nb.core.budget.usage import Usage, UsageRecord
from rejelly_nb.core.events.spans import OpenSpan, status_of
from rejelly_nb.core.events.types import MODEL_CALL, ModelCallEnd, ModelCallStart
from rejelly_nb.core.llm.adapter import ModelAdapter, StreamOptions, model_name
from rejelly_nb.core.llm.events import close_stream
from rejelly_nb.core.llm.messages import Message
from rejelly_nb.core.llm.metering import (
    cost_of,
    estimate_output,
    estimate_usage,
    fill_record,
    highest_bound,
    make_claim,
    own_limit,
)
from rejelly_nb.core.llm.reply import Reply
from rejelly_nb.core.prompting.streaming import TurnStream
from rejelly_nb.core.runtime.booking import book, new_record, notify
from rejelly_nb.core.runtime.context import Context
from rejelly_nb.core.runtime.host import host
from rejelly_nb.errors import (
    ModelError,
    OutputTruncatedError,
    RealModelForbiddenError,
    RefusalError,
    ToolChoiceError,
)

_FIRST_BACKOFF_SECONDS = 0.25
_LONGEST_WAIT_SECONDS = 60.0
_jitter = random.SystemRandom()  # leaves a user's seeded generator alone


class _CutByCapError(OutputTruncatedError):
    """Our own bound cut the reply, so it must be asked for again or not at all."""


@dataclass(slots=True)
class ModelCall:
    """One request. After `send`, `record` is the usage of its last attempt."""

    context: Context
    model: ModelAdapter
    messages: Sequence[Message]
    options: StreamOptions
    turn: int
    stream: TurnStream | None
    record: UsageRecord | None = None

    async def send(self) -> Reply:
        """Return a whole reply. Its usage is booked, but the caller must `notify` of it."""
        if not host.real_models_allowed and self.model.provider != "mock":
            raise RealModelForbiddenError(
                f"{model_name(self.model)} was called while real models are forbidden. "
                "Use a MockModel."
            )
        attempt, cut_at = 0, None
        failures: Counter[type] | None = None  # by kind, so that one can't use up another's retries
        while True:
            attempt += 1
            self.context.check_alive()
            if cut_at and not self._can_write_more(cut_at):  # as a refused request has just shown
                raise self._too_long()
            claim = None
            if capped := self.context.account.capped():
                claim = make_claim(self.model, self.messages, self.options, cut_at)
            try:
                if claim:
                    for account in capped:
                        await account.admit(claim)
                return await self._attempt(attempt, claim)
            except _CutByCapError:
                assert claim
                cut_at, wait = claim.output_tokens, 0.0
            except ModelError as error:
                failures = failures or Counter()
                if failures[type(error)] >= error.retries:
                    raise
                wait = _wait_after(error, failures[type(error)])
                failures[type(error)] += 1
            finally:
                if claim:
                    claim.release()
            await asyncio.sleep(wait)

    async def _attempt(self, attempt: int, claim: Claim | None) -> Reply:
        model, options, reply = self.model, self.options, Reply()
        data: ModelCallStart = {"provider": model.provider, "model": model.id, "attempt": attempt}
        if claim:
            data["reserved_nano_usd"] = claim.price(claim.output_tokens)
            if claim.bounded:
                options = replace(options, max_tokens=claim.output_tokens)
                data["max_tokens"] = claim.output_tokens
        with OpenSpan(MODEL_CALL, data) as span:
            span.start.live = reply
            try:
                await self._receive(reply, options)
                self._check(reply, options)
            except BaseException as error:
                span.result["partial"] = reply.message()
                if isinstance(error, ModelError) and error.status:
                    reply.notes["http_status"] = error.status
                record = self._book(reply, options, error)
                if self.stream and isinstance(error, Exception):
                    self.stream.fail(error)
                with suppress(*() if isinstance(error, Exception) else (Exception,)):
                    notify(self.context, record)  # but a callback can't undo a cancellation
                raise
            finally:
                span.start.live = None
                span.result.update(cast(ModelCallEnd, reply.notes))
            self._book(reply, options, None)
            return reply

    async def _receive(self, reply: Reply, options: StreamOptions) -> None:
        if stream := self.stream:
            stream.start()
        events = self.model.stream(self.messages, options)
        try:
            async for event in events:
                reply.add(event)
                if stream:
                    stream.add(event)
        except BaseException:
            await close_stream(events)
            raise

    def _check(self, reply: Reply, options: StreamOptions) -> None:
        finish = reply.finish
        if finish and finish.reason == "length":
            raise self._truncated(reply, options)
        if finish and finish.reason in ("refusal", "content_filter"):
            reason = finish.detail or "a content filter stopped the reply"
            raise RefusalError(f"{model_name(self.model)} gave no answer: {reason}")
        if (choice := options.tool_choice) not in (None, "auto"):
            called = {call.name for call in reply.calls.values()}
            if not {"none": not called, "required": called}.get(str(choice), called == {choice}):
                raise ToolChoiceError(
                    f"{model_name(self.model)} ignored tool_choice={choice!r}: it called "
                    f"{', '.join(sorted(called)) or 'no tool'}. Ask for it in the prompt too, "
                    "or use a server that enforces it."
                )

    def _truncated(self, reply: Reply, options: StreamOptions) -> OutputTruncatedError:
        bound = options.max_tokens
        # A reply that stopped far short of our bound ran into something else: the context window.
        # With neither a count nor any text, hidden reasoning took the whole bound.
        written = reply.usage.completion_tokens if reply.usage else reply.chars or bound
        if bound and written and written * 2 > bound and self._can_write_more(bound):
            return _CutByCapError(
                f"The reply needs more than the {bound:,} tokens reserved for it."
            )
        return self._too_long()

    def _can_write_more(self, bound: int) -> bool:
        highest = highest_bound(self.model, self.options)
        return highest is None or bound < highest

    def _too_long(self) -> OutputTruncatedError:
        limit = own_limit(self.model, self.options)
        cause = f"max_tokens={limit:,}" if limit else "the model's own token limit"
        return OutputTruncatedError(
            f"The reply of {model_name(self.model)} was cut off by {cause}. "
            "Raise max_tokens, shorten the prompt or ask for less."
        )

    def _book(
        self, reply: Reply, options: StreamOptions, error: BaseException | None
    ) -> UsageRecord:
        record = self.record = new_record(self.context, "model")
        usage = reply.usage
        if usage is None and _may_be_billed(reply, error):
            usage, record["estimated"] = estimate_usage(self.messages, options, reply.chars), True
        elif usage and error and not reply.finish:  # a running total, from before the break
            written = max(usage.completion_tokens, estimate_output(options, reply.chars))
            usage, record["estimated"] = replace(usage, completion_tokens=written), True
        fill_record(record, self.model, usage or Usage(), self.turn)
        record["status"] = status_of(error)
        if (sent_at := reply.sent_at) is not None:
            record["duration_s"] = perf_counter() - sent_at
            record["ttft_s"] = reply.first_token_at and reply.first_token_at - sent_at
        record["costs"] = None if usage else {}
        try:
            if usage:
                record["costs"] = cost_of(self.model, usage)
        finally:  # the tokens were used, even if a user's `calculate_cost` fails
            book(self.context, record)
        return record


def _may_be_billed(reply: Reply, error: BaseException | None) -> bool:
    if error is None or reply.chars or reply.finish:
        return True
    if isinstance(error, ModelError):
        return error.billable
    return reply.sent_at is not None and not isinstance(error, Exception)


def _wait_after(error: ModelError, failures: int) -> float:
    if error.retry_after is not None:
        return min(error.retry_after, _LONGEST_WAIT_SECONDS)
    longest = min(_FIRST_BACKOFF_SECONDS * 2.0**failures, _LONGEST_WAIT_SECONDS)
    return _jitter.uniform(longest / 2, longest)
