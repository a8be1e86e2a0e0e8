"""Which cell sent which turn of a conversation, so that a notebook reads as its chats did."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from IPython.core.interactiveshell import InteractiveShell

from rejelly_nb.core.agents.chat import Chat, ChatTurn
from rejelly_nb.core.budget.account import Cap
from rejelly_nb.core.runtime.run import Run
from rejelly_nb.errors import ChatError
from rejelly_nb.notebook.kernel.cell import Cell

Turns = tuple[ChatTurn[Any], ...]

_SENDS = re.compile("%%chat|run_cell_magic")


@dataclass(frozen=True, slots=True)
class _Sender:
    """An execution of a cell, and the name by which it called the chat."""

    cell_id: str | None
    execution: object
    name: str


@dataclass(frozen=True, slots=True)
class _Sent:
    """A cell's turn, as the last of the `turns` that the chat then had."""

    by: _Sender
    turns: Turns


class Conversations:
    """`of_agents` has the chat of each agent that `%%chat` was given, by the name as written."""

    def __init__(self, shell: InteractiveShell) -> None:
        self.of_agents: dict[str, Chat[Any]] = {}
        self._shell = shell
        self._sent: WeakKeyDictionary[Chat[Any], list[_Sent]] = WeakKeyDictionary()
        self._deleted: set[str] = set()
        self._latest: dict[str | None, _Sender] = {}  # by cell id

    async def send(
        self, name: str, chat: Chat[Any], text: str, cell: Cell | None, new: bool, cap: Cap
    ) -> Any:
        """Take a turn, in place of the cell's earlier one and all that came after that."""
        log = self._sent.setdefault(chat, [])
        at = self._find(log, text, cell) if cell else None
        after = () if new else None if at is None else self._before(chat, log, log[at])
        answer = await chat.send(text, after=after, cap=cap)
        if at is not None:
            del log[at:]
        if cell:
            sender = self._latest[cell.id] = _Sender(cell.id, cell.info, name)
            log.append(_Sent(sender, chat.turns))
        return answer

    def _find(self, log: list[_Sent], text: str, cell: Cell) -> int | None:
        """Where the cell's last execution is in the log."""
        if cell.id:
            own = (at for at, sent in enumerate(log) if sent.by.cell_id == cell.id)
            return next((at for at in own if log[at].by.execution is not cell.info), None)
        # With no id, a second "yes" can't be told from a cell that is run again. But the opening
        # message is seldom said twice, so in a notebook it means that Run All has begun again.
        in_notebook = cell.attended and hasattr(self._shell, "kernel")
        return 0 if in_notebook and log and log[0].turns[-1].message == text else None

    def _before(self, chat: Chat[Any], log: list[_Sent], sent: _Sent) -> Turns:
        for at, turn in enumerate(chat.turns):
            if turn.run is sent.turns[-1].run:
                return chat.turns[:at]
        # The chat has lost the turn since, as to `--new`, so go back to how it was then.
        gone = self._withdrawn(log)
        return tuple(turn for turn in sent.turns[:-1] if turn.run not in gone)

    def _withdrawn(self, log: list[_Sent]) -> set[Run]:
        """The runs of turns whose cells were deleted or rewritten, or now talk to another chat."""
        return {
            sent.turns[-1].run
            for sent in log
            if sent.by.cell_id in self._deleted or self._has_moved(sent.by)
        }

    def _has_moved(self, then: _Sender) -> bool:
        now = self._latest[then.cell_id]
        return bool(then.cell_id) and now.execution is not then.execution and now.name != then.name

    def follow_edits(self) -> None:
        """Forget withdrawn turns. JupyterLab names the deleted cells in its next request."""
        if not (self._sent and hasattr(self._shell, "get_parent")):
            return
        request = self._shell.get_parent()
        metadata, code = request.get("metadata") or {}, request.get("content", {}).get("code")
        cell_id, is_rewritten = metadata.get("cellId"), code and not _SENDS.search(code)
        self._deleted.update(metadata.get("deletedCells") or ())
        if cell_id and is_rewritten:
            self._deleted.add(cell_id)
        for chat, log in list(self._sent.items()):
            gone = self._withdrawn(log)
            if turns := [turn for turn in chat.turns if turn.run in gone]:
                with suppress(ChatError):  # it is answering, so the next cell tries again
                    chat.forget(*turns)
        if not is_rewritten:  # the deletion was undone
            self._deleted.discard(cell_id)
