"""A conversation with an agent."""

from collections.abc import Coroutine, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import TYPE_CHECKING, Any, Generic, TypeVar, Unpack

from rejelly_nb.core.agents.chat_queue import SendQueue
from rejelly_nb.core.agents.sync import run_sync
from rejelly_nb.core.budget.account import NO_CAP, Account, Cap
from rejelly_nb.core.budget.totals import UsageStats
from rejelly_nb.core.llm.earlier import Earlier
from rejelly_nb.core.llm.messages import Message, copy_messages
from rejelly_nb.core.runtime.exchange import Exchange
from rejelly_nb.core.runtime.host import host
from rejelly_nb.core.runtime.run import Run, RunOptions
from rejelly_nb.core.runtime.run_with import OpenRun
from rejelly_nb.core.values.wording import counted
from rejelly_nb.errors import ChatError, ContextOverflowError

if TYPE_CHECKING:
    from rejelly_nb.core.agents.agent import Agent, AgentOptions

R = TypeVar("R")


@dataclass(frozen=True, slots=True, eq=False)
class ChatTurn(Generic[R]):
    """A message, the agent's answer, and the run that has their trace and usage."""

    message: Any
    answer: R
    run: Run
    history: Earlier = field(repr=False)  # up to the end of this turn


class Chat(Generic[R]):
    """A conversation with an agent. As the result of a cell, it shows its transcript.

    chat = support.chat()
    await chat("Where is A-17?")
    await chat("Refund it.")
    """

    def __init__(self, agent: "Agent[..., R]", /, **arguments: Any) -> None:
        self.agent, self.arguments = agent, arguments
        self._turns: tuple[ChatTurn[R], ...] = ()
        self._accounts: list[Account] = []
        self._queue = SendQueue()
        self._check_arguments(arguments, complete=False)

    def __call__(self, message: Any, /, **arguments: Any) -> Coroutine[Any, Any, R]:
        """Send a message, and return the answer. `arguments` go to the agent, this time only."""
        return self.send(message, arguments)

    def run_sync(self, message: Any, /, **arguments: Any) -> R:
        """Send a message without `await`."""
        return run_sync(self(message, **arguments))

    @property
    def turns(self) -> tuple[ChatTurn[R], ...]:
        """Each has its `message`, `answer` and `run`."""
        return self._turns

    @property
    def messages(self) -> list[Message]:
        """Copies of the messages that will come before the next instruction."""
        return copy_messages(_history_of(self._turns).messages())

    @property
    def usage(self) -> UsageStats:
        """All that this chat has used, even on turns that failed or are gone."""
        return UsageStats.itemised_total_of([account.usage() for account in self._accounts])

    def undo(self, turns: int = 1) -> None:
        """Take back the last turn, or several. What their tools did stays done."""
        _check_count("undo", turns)
        if turns > len(self._turns):
            has = counted(len(self._turns), "turn")
            raise ChatError(f"Can't undo {counted(turns, 'turn')}, as the chat has {has}.")
        self.forget(*self._turns[len(self._turns) - turns :])

    def keep_last(self, turns: int) -> None:
        """Forget all but the latest turns, so that a long conversation fits the model again."""
        _check_count("keep_last", turns)
        self.forget(*self._turns[: max(len(self._turns) - turns, 0)])

    def forget(self, *turns: ChatTurn[R]) -> None:
        """Take these of `chat.turns` out of the conversation, and keep the rest."""
        if self._queue.is_busy:
            raise ChatError("The chat is still answering. Await that before you change its turns.")
        if strangers := [turn for turn in turns if not isinstance(turn, ChatTurn)]:
            raise ChatError(f"forget takes items of chat.turns, not {strangers[0]!r:.60}.")
        gone = {turn.run for turn in turns}
        self._turns = _chained(turn for turn in self._turns if turn.run not in gone)

    def fork(self, **overrides: "Unpack[AgentOptions]") -> "Chat[R]":
        """Return a chat that goes on from here by itself, with any options of the agent changed.

        cheap = chat.fork(model="openai:gpt-6-luna")
        """
        other = Chat(self.agent.fork(**overrides) if overrides else self.agent, **self.arguments)
        other._turns = self._turns
        return other

    def save(self, path: str | PathLike[str]) -> None:
        """Write the transcript to an `.html` file, or every turn's trace to a `.jsonl` file."""
        host.save(self, path)

    async def send(
        self,
        message: Any,
        arguments: Mapping[str, Any] | None = None,
        *,
        after: Iterable[ChatTurn[R]] | None = None,
        cap: Cap = NO_CAP,
    ) -> R:
        """Take a turn. If it succeeds, the turns `after` which it came replace the chat's own."""
        arguments = {**self.arguments, **(arguments or {})}
        self._check_arguments(arguments, complete=True)
        async with self._queue.place():
            turns = self._turns if after is None else _chained(after)
            exchange = Exchange(_history_of(turns), len(turns) + 1)
            opened = OpenRun(RunOptions(trace={"name": self.agent.id}, cap=cap))
            try:
                async with opened as run:
                    opened.context.exchange = exchange
                    self._accounts.append(run.account)
                    answer = await self.agent(message, **arguments)
            except ContextOverflowError as error:
                _advise(error, len(turns))
                raise
            history = exchange.close(message, answer)
            self._turns = (*turns, ChatTurn(message, answer, run, history))
            return answer

    def _check_arguments(self, arguments: Mapping[str, Any], complete: bool) -> None:
        signature = self.agent.signature
        try:
            (signature.bind if complete else signature.bind_partial)("", **arguments)
        except TypeError as error:
            name = self.agent.id
            raise ChatError(
                f"Can't chat with {name}{signature}: {error}. Its first parameter takes the "
                f"message, and any others go by name: {name}.chat(name=value)."
            ) from None

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return host.show(self)

    def __repr__(self) -> str:
        return f"<Chat with {self.agent.id}, {counted(len(self._turns), 'turn')}>"


def _check_count(method: str, turns: int) -> None:
    if type(turns) is not int or turns < 0:
        raise ChatError(f"{method} takes a number of turns, 0 or more, not {turns!r:.60}.")


def _history_of(turns: Sequence[ChatTurn[Any]]) -> Earlier:
    return turns[-1].history if turns else Earlier()


def _chained(turns: Iterable[ChatTurn[R]]) -> tuple[ChatTurn[R], ...]:
    """The turns, each with a history of only those before it here."""
    chained, history = [], Earlier()
    for turn in turns:
        if turn.history.before and turn.history.before.digest != history.digest:
            turn = replace(turn, history=history.then(list(turn.history.own)))
        chained.append(turn)
        history = turn.history
    return tuple(chained)


def _advise(error: ContextOverflowError, turns: int) -> None:
    if turns:
        error.args = (
            f"{error} This chat has {counted(turns, 'earlier turn')}. To forget the oldest, call "
            f"chat.keep_last({turns // 2}), and send the message again.",
        )
