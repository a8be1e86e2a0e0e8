"""One chat request: the most that it may use, what it did use, and whether its reply is whole."""

import sys
from collections.abc import AsyncIterator, Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any, cast

from rejelly_nb.core.budget.claim import Claim
from rejelly_nb.core.budget.usage import LONG_TOKENS, Usage, nano_usd
from rejelly_nb.core.events.types import ModelCallEnd
from rejelly_nb.core.llm.adapter import ModelAdapter, cost_of, model_name, own_limit
from rejelly_nb.core.llm.events import Finish, ModelEvent
from rejelly_nb.core.llm.messages import Message
from rejelly_nb.core.llm.options import StreamOptions
from rejelly_nb.core.llm.reply import Reply
from rejelly_nb.core.llm.tokens import estimate_output, estimate_usage
from rejelly_nb.core.prompting.repeats import note_prompt
from rejelly_nb.core.runtime.request import Attempts, Request, Used
from rejelly_nb.errors import ModelError, OutputTruncatedError, RefusalError, ToolChoiceError

GENEROUS_BOUND = 128_000  # as much as any model writes today
LEAST_BOUND = 16  # the Responses API refuses less


class CutByCapError(OutputTruncatedError):
    """The token limit that we set for a cap cut the reply, so it is retried with a higher one."""

    def __init__(self, bound: int) -> None:
        message = f"The reply needs more than the {bound:,} tokens reserved for it."
        super().__init__(message, retries=sys.maxsize, retry_after=0)
        self.bound = bound


class ChatRequest(Request):
    """`await open(...)`, stream with `options` into `reply`, and then always `close(...)`.

    `shown` is the reply as it leaves the model's middleware, which is what the trace shows.
    """

    __slots__ = ("_may_call_others", "_own_limit", "messages", "options", "reply", "shown")

    def __init__(
        self,
        attempts: Attempts,
        model: ModelAdapter,
        messages: Sequence[Message],
        options: StreamOptions,
        may_call_others: bool = False,
    ) -> None:
        super().__init__(attempts, model)
        self.messages, self.options = messages, options
        self._own_limit, self._may_call_others = own_limit(model, options), may_call_others

    async def open(self, cut_at: int | None, shown: Reply | None = None) -> None:
        """Reserve and start the request. `cut_at` is a token limit that cut an earlier attempt."""
        # The model's own output limit may have been learned only since that attempt.
        if cut_at and not self._can_write_more(cut_at):
            raise self._too_long()
        await self.reserve(partial(self.worst_case, cut_at))
        if self.max_tokens:
            self.options = self.options.with_limit(self.max_tokens)
        self.reply = Reply()
        self.span.start.live = self.shown = shown or self.reply

    def stream(self) -> AsyncIterator[ModelEvent]:
        return self.model.stream(self.messages, self.options)

    def close(self, error: BaseException | None) -> None:
        self.span.start.live = None
        if self.reply.notes or self.shown.notes:
            self.span.result = cast(ModelCallEnd, self.reply.notes | self.shown.notes)
        if error:
            self.span.result["partial"] = self.shown.message()
        self.finish(self._used(error), error)

    def worst_case(self, cut_at: int | None) -> Claim:
        model = self.model
        prompt = model.max_prompt_tokens(self.messages, self.options)
        bound = self._own_limit or max(GENEROUS_BOUND, 4 * (cut_at or 0))
        bound = min(bound, self._highest_bound() or bound)
        least = max(cut_at + 1 if cut_at else LEAST_BOUND, model.least_max_tokens(self.options))
        record = self.first_record(estimate_usage(self.messages, self.options, 0))
        return Claim(
            record,
            prompt,
            bound,
            min(least, bound),
            _DearestPrices(model, prompt).__getitem__,
            has_own_limit=self._own_limit is not None,
            may_call_others=self._may_call_others,
            offers_tools=bool(self.options.tools),
            cut_at=cut_at,
            price_advice=model.price_advice,
        )

    def _used(self, error: BaseException | None) -> Used:
        reply, options = self.reply, self.options
        used = Used(reply.usage)
        if reply.usage is None and _may_be_billed(reply, error):
            usage = estimate_usage(self.messages, options, reply.chars)
            if isinstance(error, CutByCapError):
                usage.completion_tokens = error.bound
            used = Used(usage, estimated=True)
        # The stream broke off, so the server's last count may be too low.
        elif reply.usage and error and not reply.finish:
            written = max(reply.usage.completion_tokens, estimate_output(options, reply.chars))
            used = Used(replace(reply.usage, completion_tokens=written), estimated=True)
        if (sent_at := reply.sent_at) is not None:
            used.duration_s = perf_counter() - sent_at
            used.ttft_s = reply.first_token_at and reply.first_token_at - sent_at
        if reply.calls:
            used.outcome = "tool_turn"
        if (counts := used.usage) and (counts.tier or counts.prompt_tokens >= LONG_TOKENS):
            used.details = self._details(counts, error)
        return used

    def _details(self, usage: Usage, error: BaseException | None) -> dict[str, Any]:
        details: dict[str, Any] = {"tier": usage.tier} if usage.tier else {}
        invocation, digests = self._attempts.context.invocation, self._attempts.digests
        # If middleware added or dropped messages, the turn's digests don't describe them.
        if error or usage.prompt_tokens < LONG_TOKENS or len(digests) != len(self.messages):
            return details
        sender = invocation and invocation.config.id, self.model.id
        return details | note_prompt(
            sender, self.messages, digests, self.options, usage.prompt_tokens
        )

    def fault_in(self, reply: Reply) -> ModelError | None:
        """The error for a reply that was truncated, refused or ignored `tool_choice`, if any."""
        finish = reply.finish
        if finish and finish.reason == "length":
            return self._truncated(reply)
        if finish and finish.reason in ("refusal", "content_filter"):
            reason = finish.detail or "a content filter stopped the reply"
            return RefusalError(f"{model_name(self.model)} gave no answer: {reason}")
        if finish and finish.reason not in ("stop", "tool_calls") and _failed(reply, finish):
            reason = finish.detail or f"the reply was stopped with {finish.reason!r:.100}"
            return ModelError(
                f"{model_name(self.model)} gave no answer: {reason}. Run it again, or simplify "
                "the prompt or the tools."
            )
        if (choice := self.options.tool_choice) is None or choice == "auto":
            return None
        called = {call.name for call in reply.calls.values()}
        if _obeys(choice, called):
            return None
        return ToolChoiceError(
            f"{model_name(self.model)} ignored tool_choice={choice!r}: it called "
            f"{', '.join(sorted(called)) or 'no tool'}. Ask for it in the prompt too, "
            "or use a server that enforces it."
        )

    def _truncated(self, reply: Reply) -> ModelError:
        bound = self.max_tokens
        # A reply that stopped far short of our limit was cut by the context window instead. With
        # no token count, hidden reasoning may have used up the limit, unless that was generous.
        if reply.usage:
            written = reply.usage.completion_tokens
        else:
            written = reply.chars if bound and bound >= GENEROUS_BOUND else bound or 0
        if bound and written * 2 > bound and self._can_write_more(bound):
            return CutByCapError(bound)
        return self._too_long()

    def _highest_bound(self) -> int | None:
        return self._own_limit or self.model.output_limit

    def _can_write_more(self, bound: int) -> bool:
        highest = self._highest_bound()
        return highest is None or bound < highest

    def _too_long(self) -> OutputTruncatedError:
        limit = self._own_limit
        cause = f"max_tokens={limit:,}" if limit else "the model's own token limit"
        return OutputTruncatedError(
            f"The reply of {model_name(self.model)} was cut off by {cause}. "
            "Raise max_tokens, shorten the prompt or ask for less."
        )


class _DearestPrices(dict[int, int | None]):
    """The most that a prompt can cost with a reply of each length. Each is worked out once."""

    def __init__(self, model: ModelAdapter, prompt_tokens: int) -> None:
        self._model, self._prompt_tokens = model, prompt_tokens

    def __missing__(self, output_tokens: int) -> int | None:
        dearest = None
        for usage in self._model.possible_usages(self._prompt_tokens, output_tokens):
            if (costs := cost_of(self._model, usage)) is not None:
                dearest = max(dearest or 0, nano_usd(costs))
        self[output_tokens] = dearest
        return dearest


# A job that sends batches sets this, so that its rows make requests of another kind.
request_maker: ContextVar[Callable[..., ChatRequest]] = ContextVar(
    "rejelly_request_maker", default=ChatRequest
)


def _obeys(choice: str, called: set[str]) -> bool:
    if choice == "required":
        return bool(called)
    return called == (set() if choice == "none" else {choice})


def _failed(reply: Reply, finish: Finish) -> bool:
    """A reason that we don't know may be a server's own word for "stop", if there is an answer."""
    return finish.reason == "error" or not (reply.calls or "".join(reply.text).strip())


def _may_be_billed(reply: Reply, error: BaseException | None) -> bool:
    if error is None or reply.chars or reply.finish:
        return True
    if isinstance(error, ModelError):
        return error.billable
    return reply.sent_at is not None and not isinstance(error, Exception)
