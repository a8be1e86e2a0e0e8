"""Pacing a model: requests and tokens a minute, and calls at once."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from math import ceil
from time import time

from limits import RateLimitItem, RateLimitItemPerSecond

from rejelly_nb.core.budget.usage import Usage
from rejelly_nb.core.events.spans import note_wait
from rejelly_nb.core.llm.adapter import model_name, own_limit
from rejelly_nb.core.llm.events import ModelEvent
from rejelly_nb.core.llm.tokens import prompt_tokens
from rejelly_nb.core.runtime.models import ModelContext, ModelMiddleware, to_adapter
from rejelly_nb.errors import ModelConfigError, RateLimitError
from rejelly_nb.models.limits.counters import LEASE_SECONDS, open_counters
from rejelly_nb.models.remote.batched import goes_in_a_batch
from rejelly_nb.models.settings import check_count

WINDOW_SECONDS = 60
_POLL_SECONDS = 0.05  # for a slot that another process holds
_MAX_TOKEN_UNITS = 5_000  # a moving window keeps one entry per unit, so tokens count in bundles


def with_limit(
    *,
    rpm: int | None = None,
    tpm: int | None = None,
    concurrency: int | None = None,
    store: str | None = None,
    wait: bool = True,
    name: str | None = None,
) -> ModelMiddleware:
    """Keep a model under a rate. A call waits its turn, or with `wait=False` raises RateLimitError.

    augment_model("openai:gpt-6-luna", [with_limit(rpm=500, tpm=200_000, concurrency=20)])

    Equal limits on one model, or under one `name`, are one limit: in this process, or in every
    process whose `store` is the same Redis URL.
    """
    limits = {"rpm": rpm, "tpm": tpm, "concurrency": concurrency}
    if all(limit is None for limit in limits.values()):
        raise ModelConfigError("with_limit needs rpm, tpm or concurrency.")
    for label, limit in limits.items():
        if limit is not None:
            check_count(label, limit)
    open_counters(store)
    return _Limit(rpm, tpm, concurrency, wait, name, store)


@dataclass(frozen=True, slots=True)
class _Limit:
    """The middleware. Its state is in `_limiter`, so that unpickled copies share one count."""

    rpm: int | None
    tpm: int | None
    concurrency: int | None
    wait: bool
    name: str | None
    store: str | None = field(repr=False)

    shapes_reply = False

    async def __call__(
        self, ctx: ModelContext, next: Callable[[], AsyncIterator[ModelEvent]]
    ) -> AsyncIterator[ModelEvent]:
        if goes_in_a_batch(ctx.model):  # batches have limits of their own
            async for event in next():
                yield event
            return
        limiter = _limiter(self, self.name or model_name(to_adapter(ctx.model)))
        holder = os.urandom(8).hex()
        usage = renewal = None
        try:
            expected = await limiter.enter(holder, ctx)
            if self.store and self.concurrency:
                renewal = asyncio.create_task(limiter.keep_slot(holder))
            async for event in next():
                if type(event) is Usage:
                    usage = event
                yield event
        finally:
            if renewal:
                renewal.cancel()
            limiter.leave(holder)
            if usage:
                limiter.settle(usage, expected)


class _Limiter:
    """One limit on one model. Calls stand in line, and only the first asks the store."""

    def __init__(self, limit: _Limit, name: str) -> None:
        self._limit, self._name, self._counters = limit, name, open_counters(limit.store)
        self._slots = f"slots/{name}/{limit.concurrency}"
        self._unit = ceil((limit.tpm or 1) / _MAX_TOKEN_UNITS)
        self._owed = 0  # tokens used but not yet counted; negative after rounding up to a bundle
        self._usual_output = 0
        self._lines: dict[asyncio.AbstractEventLoop, asyncio.Lock] = {}
        self._wakers: set[Callable[[], object]] = set()

    async def enter(self, holder: str, ctx: ModelContext) -> int:
        """Wait for room. Returns the tokens that were counted for the call."""
        async with self._line():
            while self._limit.concurrency and not await self._take_slot(holder):
                self._raise_unless_waiting(f"{self._limit.concurrency:,} calls at once")
                await self._wait_for_slot()
            tokens = self._expect(ctx)
            while in_the_way := await self._counters.run(self._take_rates, tokens):
                limit, seconds = in_the_way
                self._raise_unless_waiting(limit)
                note_wait(seconds, f"the limit of {limit}")
                await asyncio.sleep(min(seconds, LEASE_SECONDS / 3))
                await self._take_slot(holder)  # renews its lease
            return tokens

    def _line(self) -> asyncio.Lock:
        if (loop := asyncio.get_running_loop()) not in self._lines:
            for closed in [other for other in list(self._lines) if other.is_closed()]:
                self._lines.pop(closed, None)
            self._lines[loop] = asyncio.Lock()
        return self._lines[loop]

    def _raise_unless_waiting(self, limit: str) -> None:
        if not self._limit.wait:
            raise RateLimitError(
                f"{self._name} is at its limit of {limit}. Try again later, or pass wait=True."
            )

    async def _take_slot(self, holder: str) -> bool:
        size = self._limit.concurrency
        return not size or await self._counters.run(
            self._counters.take_slot, self._slots, holder, size
        )

    async def _wait_for_slot(self) -> None:
        freed = asyncio.Event()
        wake = partial(asyncio.get_running_loop().call_soon_threadsafe, freed.set)
        self._wakers.add(wake)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await freed.wait()
        finally:
            self._wakers.discard(wake)

    async def keep_slot(self, holder: str) -> None:
        while True:
            await asyncio.sleep(LEASE_SECONDS / 3)
            with suppress(ModelConfigError):  # a Redis failure must not fail a running call
                await self._take_slot(holder)

    def leave(self, holder: str) -> None:
        if self._limit.concurrency:
            self._counters.free_slot(self._slots, holder)
            for wake in list(self._wakers):
                wake()

    def _expect(self, ctx: ModelContext) -> int:
        if not (tpm := self._limit.tpm):
            return 0
        prompt = prompt_tokens(ctx.messages, ctx.options, worst=False)
        if prompt > tpm:
            raise RateLimitError(
                f"A prompt of about {prompt:,} tokens can never pass tpm={tpm:,}. "
                "Shorten it, or raise the limit."
            )
        return min(
            tpm, prompt + (own_limit(to_adapter(ctx.model), ctx.options) or self._usual_output)
        )

    def settle(self, usage: Usage, expected: int) -> None:
        if self._limit.tpm:
            self._owed += max(0, usage.total_tokens - expected)
            self._usual_output = usage.completion_tokens

    def _take_rates(self, tokens: int) -> tuple[str, float] | None:
        """Count the call, or return the limit in its way and the seconds until that eases."""
        rates, wanted, units = self._counters.rates, [], 0
        if rpm := self._limit.rpm:
            wanted.append((_window(rpm, "requests"), 1, f"{rpm:,} requests a minute"))
        if tpm := self._limit.tpm:
            window = _window(tpm // self._unit, "tokens")
            if units := min(ceil((tokens + self._owed) / self._unit), window.amount):
                wanted.append((window, units, f"{tpm:,} tokens a minute"))
        for attempt in (rates.test, rates.hit):  # neither is spent while the other is full
            for window, cost, label in wanted:
                if not attempt(window, self._name, cost=cost):
                    eases_at = rates.get_window_stats(window, self._name).reset_time
                    return label, max(eases_at - time(), 0.005)
        self._owed += tokens - units * self._unit
        return None


def _window(amount: int, what: str) -> RateLimitItem:
    return RateLimitItemPerSecond(amount, WINDOW_SECONDS, namespace=what)


_limiter = cache(_Limiter)
