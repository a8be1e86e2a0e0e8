"""`%%chat`: a cell's text as the next message of a conversation."""

from argparse import Namespace
from typing import Any

from IPython.core.error import UsageError

from rejelly_nb.core.agents.agent import Agent
from rejelly_nb.core.agents.chat import Chat
from rejelly_nb.core.budget.account import NO_CAP, Cap
from rejelly_nb.errors import ChatError, ContextOverflowError
from rejelly_nb.notebook import magics
from rejelly_nb.notebook.compiler.flags import Flags, dollars
from rejelly_nb.notebook.session import NotebookSession

CHAT_FLAGS = Flags("%%chat").add("name", nargs="*").switch("--new").add("--budget", type=dollars)
CHAT_FLAGS.add("--out").switch("--quiet")
TRANSCRIPT_FLAGS = Flags("%chat").add("name", nargs="*")


def read_line(flags: Flags, line: str) -> Namespace:
    values = flags.read(line.rpartition("\n")[2])  # comments above the magic come first
    if len(values.name) != 1:
        flags.error("name one agent or Chat. Write `%%chat support`, and the message below it.")
    [values.name] = values.name
    if (out := getattr(values, "out", None)) and not out.isidentifier():
        flags.error(f"--out needs a variable's name, not {out!r}.")
    return values


def find_chat(session: NotebookSession, magic: str, name: str, found: Any) -> Chat[Any]:
    """The chat that a name stands for, with the notebook's latest version of its agent."""
    if isinstance(found, Chat):
        found.agent = magics.current_version(found.agent, session.shell.user_ns)
        return found
    if found is name:
        raise UsageError(f"{magic}: {name} is not defined. Run its cell first.")
    if not isinstance(found, Agent):
        raise UsageError(f"{magic} needs an agent or a Chat, and {name} is {found!r:.60}.")
    try:
        chat = session.conversations.of_agents.setdefault(name, found.chat())
    except ChatError as error:
        raise UsageError(f"{magic}: {error}") from None
    chat.agent = found
    return chat


async def send(session: NotebookSession, chat: Chat[Any], flags: Namespace, body: str) -> Any:
    """The answer, unless it is bound to a variable or the cell's view shows it."""
    if not body.strip():
        raise UsageError(
            f"%%chat: the cell has no message. For the transcript, write %chat {flags.name}"
        )
    cap = NO_CAP if flags.budget is None else Cap.of(usd=flags.budget)
    cell, settings = session.current, session.settings
    text = body.strip("\r\n")
    try:
        answer = await session.conversations.send(flags.name, chat, text, cell, flags.new, cap)
    except ChatError as error:
        raise UsageError(f"%%chat: {error}") from None
    except ContextOverflowError as error:
        if chat.turns:
            error.args = (f"{error} Here, `chat = %chat {flags.name}` gives you the chat.",)
        raise
    if flags.out:
        session.shell.user_ns[flags.out] = answer
    is_shown = cell and settings.views and settings.keep_text and not flags.quiet
    return None if flags.out or is_shown else answer
