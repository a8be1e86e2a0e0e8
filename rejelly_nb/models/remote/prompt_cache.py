"""Choosing which prefixes of a prompt a server should cache.

Writing a prefix costs a quarter more than sending it plainly, and reading it nine tenths less.
So a prefix is marked only if there is reason to think that it will be sent again.
"""

import asyncio
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import islice
from time import monotonic
from typing import NamedTuple

from rejelly_nb.core.llm.options import StreamOptions
from rejelly_nb.core.runtime.context import current
from rejelly_nb.core.values.json import dumps
from rejelly_nb.models.remote.negotiation import WireRequest
from rejelly_nb.models.remote.prefixes import END, TOOLS, Marks, Place, prefixes_of

_BYTES_PER_TOKEN = 3  # on the low side, since a mark on too short a prefix costs nothing
_USERS_OWN = ("cache_control", "prompt_cache_options", "prompt_cache_retention")
_MOST_MARKS = 4
_CHANCE_THAT_REPAYS = 0.25  # a write costs 0.25 more than plain input, and a read 0.9 less
_LONGEST_WAIT_SECONDS = 30
_PREFIXES_KEPT = 20_000


class CacheRules(NamedTuple):
    """A server caches a prefix of `least_tokens` or more, until `seconds` after its last use."""

    least_tokens: int
    seconds: float
    marks_tools: bool


@dataclass(slots=True)
class _Odds:
    """How often one kind of guess, that a prefix will be sent again, has come true."""

    made: int = 0
    won: int = 0

    def are_good(self, is_likely: bool) -> bool:
        """A likely guess starts with two wins, and an unlikely one with four losses."""
        chance = (self.won + 2) / (self.made + 2) if is_likely else self.won / (self.made + 4)
        return chance >= _CHANCE_THAT_REPAYS


@dataclass(slots=True)
class _Write:
    """A request that is writing to the cache. What it writes can be read once its reply begins."""

    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    def can_be_awaited(self) -> bool:
        return not self.ended.is_set() and self.loop is asyncio.get_running_loop()


@dataclass(slots=True)
class _Prefix:
    """What is known of a prefix that was sent lately."""

    forget_at: float = 0
    cached_until: float = 0
    job: str | None = None
    prompts: int = 0  # how many different prompts have begun with it, in that job or outside any
    last_prompt: int = 0
    waiting: int = 0  # how many requests that begin with it have yet to choose their marks
    was_whole: bool = False  # whether it has been all of a prompt
    guess: _Odds | None = None  # the odds to improve if another prompt begins with it
    write: _Write | None = None


class PromptCache:
    """What one model has lately been sent, and what its server should therefore have cached."""

    def __init__(self, rules: CacheRules) -> None:
        self.rules, self.least_size = rules, rules.least_tokens * _BYTES_PER_TOKEN
        self.odds: defaultdict[Hashable, _Odds] = defaultdict(_Odds)
        # When the newer table is full, the older is dropped, with all that wasn't used meanwhile.
        self._newer: dict[int, _Prefix] = {}
        self._older: dict[int, _Prefix] = {}

    def plan(self, request: WireRequest, options: StreamOptions) -> "CachePlan | None":
        """None if the prompt is too short to be cached, or its caching is not for us to decide."""
        if "cache marks" in request.without or not request.settings.keys().isdisjoint(_USERS_OWN):
            return None
        setup = request.schema_json + dumps([request.tool_choice, request.settings])
        places = prefixes_of(request.tools, setup, request.messages, self.least_size)
        if not self.rules.marks_tools and request.tools:
            places = {key: place for key, place in places.items() if place.message != TOOLS}
        return CachePlan(self, places, request, options) if places else None

    def recall(self, places: dict[int, Place]) -> list[_Prefix]:
        if len(self._newer) > _PREFIXES_KEPT:
            self._older, self._newer = self._newer, {}
        now, newer, found = monotonic(), self._newer, []
        for key in places:
            prefix = newer.get(key) or self._older.get(key)
            if prefix is None or prefix.forget_at < now:
                prefix = _Prefix()
            prefix.forget_at, newer[key] = now + self.rules.seconds, prefix
            found.append(prefix)
        return found


class CachePlan:
    """One request's use of the cache: `await choose()`, then `reply_began()`, and always `close()`.

    A prefix is known here by its position in `_places`. A batch only calls `choose_for_batch`.
    """

    def __init__(
        self,
        cache: PromptCache,
        places: dict[int, Place],
        request: WireRequest,
        options: StreamOptions,
    ) -> None:
        self._cache, self._request, self._options = cache, request, options
        self._places, self._prefixes = list(places.values()), cache.recall(places)
        self._agent, self._job, self._rows_left = _caller()
        self._marked: list[int] = []
        self._guesses: list[tuple[_Prefix, _Odds]] = []
        self._write: _Write | None = None
        self._began = False
        self._continues = self._note_prompt(next(reversed(places)))

    def _note_prompt(self, prompt: int) -> bool:
        """Count the prompt on its prefixes. Returns whether it continues an earlier one."""
        continues, self._prefixes[-1].was_whole = False, True
        for prefix in reversed(self._prefixes):
            continues = continues or (prefix.was_whole and prefix is not self._prefixes[-1])
            if prefix.guess and prefix.last_prompt != prompt:
                prefix.guess.won += 1
                prefix.guess = None
            # A retry, a cell that is run again and a conversation's next turn are no new prompts.
            if not continues and prefix.last_prompt != prompt:
                prefix.prompts = prefix.prompts + 1 if prefix.job == self._job else 1
                prefix.last_prompt, prefix.job = prompt, self._job
        return continues

    async def choose(self) -> Marks:
        """Wait until what others are writing can be read, and say where to mark."""
        await self._wait_for_others()
        now = monotonic()
        cached = [at for at, prefix in enumerate(self._prefixes) if prefix.cached_until > now]
        shared = self._shared(cached[-1] if cached else None)
        if shared:
            self._write = _Write()
        for at in shared:
            self._prefixes[at].write = self._write
        # A text must be split as it was when the longer prefixes were written.
        splits = [at for at in cached if self._places[at].offset != END]
        whole = self._latest_turns() if self._will_be_continued() else []
        marked = sorted({*cached[:1], *splits, *cached[-1:], *shared, *whole})
        # If there are too many, the shortest serves most prompts and the longest save most.
        self._marked = marked[:1] + marked[1:][1 - _MOST_MARKS :]
        return self._marks()

    def choose_for_batch(self) -> Marks:
        """Mark what other prompts share. Nothing waits, and a next turn would come too late."""
        shared = [at for at, prefix in enumerate(self._prefixes) if prefix.prompts > 1]
        if shared:
            self._marked = sorted({self._most_shared(shared), shared[-1]})
        return self._marks()

    def _most_shared(self, among: list[int]) -> int:
        """Of the prefixes that the most prompts begin with, the longest."""
        return max(reversed(among), key=lambda at: self._prefixes[at].prompts)

    def _marks(self) -> Marks:
        marks: dict[int, list[Place]] = {}
        for at in self._marked:
            marks.setdefault(self._places[at].message, []).append(self._places[at])
        return marks

    async def _wait_for_others(self) -> None:
        for prefix in self._prefixes:
            prefix.waiting += 1
        try:
            # Requests that start together must see each other, though one may be a pass behind.
            await asyncio.sleep(0)
            await asyncio.sleep(0)
            deadline = asyncio.get_running_loop().time() + _LONGEST_WAIT_SECONDS
            while write := self._write_to_wait_for():
                try:
                    async with asyncio.timeout_at(deadline):
                        await write.ended.wait()
                except TimeoutError:
                    write.ended.set()  # nobody else should wait for it either
                    return
        finally:
            for prefix in self._prefixes:
                prefix.waiting -= 1

    def _write_to_wait_for(self) -> _Write | None:
        for prefix in self._prefixes:
            if prefix.write and prefix.write.can_be_awaited():
                return prefix.write
        return None

    def _shared(self, cached: int | None) -> list[int]:
        """The new prefixes to write for other prompts: the longest, and the one that most share."""
        least = self._cache.least_size + (0 if cached is None else self._places[cached].size)
        if self._places[-1].size < least:
            return []
        new = [(at, p) for at, p in enumerate(self._prefixes) if self._places[at].size >= least]
        # A job or a reborn agent suggests that more prompts will come. Others must show it.
        enough = 3 if self._job is None and not _is_reborn() else 2
        common = [at for at, prefix in new if prefix.prompts >= enough and self._rows_left != 1]
        chosen = [at for at, prefix in new if prefix.waiting]
        if not chosen and common and self._guess(common[-1], "shared", is_likely=True):
            chosen = common
        return [self._most_shared(chosen), chosen[-1]] if chosen else []

    def _will_be_continued(self) -> bool:
        request, options = self._request, self._options
        if options.will_resend:
            return True
        turn, last = len(request.messages), request.messages[-1]["content"]
        is_correction = isinstance(last, str) and last in options.corrections
        is_likely = not is_correction and (self._continues or self._is_in_a_tool_loop(turn))
        return self._guess(-1, turn, is_likely)

    def _is_in_a_tool_loop(self, turn: int) -> bool:
        """Whether tools were just called, or have been at this turn of the agent before."""
        request = self._request
        if not request.tools or request.tool_choice == "none":
            return False
        replies = (each for each in reversed(request.messages) if each["role"] == "assistant")
        has_results = any("tool_calls" in latest for latest in islice(replies, 1))
        return has_results or self._cache.odds[self._agent, turn].won > 0

    def _latest_turns(self) -> list[int]:
        """The whole prompt, and the turn before it, which another process may have cached."""
        messages, last = self._request.messages, len(self._places) - 1
        for at in reversed(range(last)):
            following = self._places[at].message + 1
            if 0 < following < len(messages) and messages[following]["role"] == "assistant":
                return [at, last]
        return [last]

    def _guess(self, at: int, kind: Hashable, is_likely: bool) -> bool:
        """Whether to write a prefix that may be sent again. Either way, we learn if it is."""
        odds = self._cache.odds[self._agent, kind]
        self._guesses.append((self._prefixes[at], odds))
        return odds.are_good(is_likely)

    def reply_began(self) -> None:
        if self._began:
            return
        self._began, until = True, monotonic() + self._cache.rules.seconds
        for at in self._marked:
            self._prefixes[at].cached_until = until
        for prefix, odds in self._guesses:
            prefix.guess = odds
        if self._write:
            self._write.ended.set()

    def close(self) -> None:
        """If no reply began, a request that was waiting takes over the writing."""
        if self._write:
            self._write.ended.set()
        if self._began:
            for _, odds in self._guesses:
                odds.made += 1


def _is_reborn() -> bool:
    """An agent that has begun again once is likely to do so again."""
    context = current.get()
    return bool(context and context.draft and context.draft.generation > 1)


def _caller() -> tuple[Hashable, str | None, int]:
    """The agent that is asking, the id of its job, and the rows that the job has left."""
    if (context := current.get()) is None:
        return None, None, 0
    config = context.invocation.config if context.invocation else None
    rows_left = max(account.rows_left for account in context.account.chain)
    job = context.run.root.run.id if rows_left else None
    return config and (config.id, config.version), job, rows_left
