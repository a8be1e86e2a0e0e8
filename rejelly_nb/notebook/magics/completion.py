"""Tab completion on our magics' lines, and of hooks in an `%%agent` body."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from IPython.core import completer

import rejelly_nb
from rejelly_nb.models.presets import PRESETS
from rejelly_nb.notebook.compiler.header import AGENT_FLAGS, PROMPT_FLAGS
from rejelly_nb.notebook.magics.agents import CALL_FLAGS, EXPORT_FLAGS, REPLAY_FLAGS
from rejelly_nb.notebook.magics.chat import CHAT_FLAGS, TRANSCRIPT_FLAGS
from rejelly_nb.notebook.magics.setup import BUDGET_FLAGS, CACHE_WORDS
from rejelly_nb.notebook.magics.traces import TRACE_FLAGS
from rejelly_nb.notebook.session import NotebookSession

_ALL_FLAGS = AGENT_FLAGS, PROMPT_FLAGS, CALL_FLAGS, EXPORT_FLAGS, REPLAY_FLAGS, BUDGET_FLAGS
_FLAGS = {
    flags.prog: flags.names for flags in (*_ALL_FLAGS, TRACE_FLAGS, CHAT_FLAGS, TRANSCRIPT_FLAGS)
} | {
    "%equip_scope": ["--clear"],
    "%equip_resource": ["--clear"],
    "%model": [],
    "%cache": [],
}
_MAGIC_LINE = re.compile(r"\s*(?:[\w, ]+=\s*)?(%%?\w+)\s")
_AGENT_CELL = re.compile(r"(?:\s*#.*\n)*\s*%%agent\b.*\n")


def make_matcher(session: NotebookSession) -> Any:
    if not hasattr(completer, "context_matcher"):
        return _matcher_for_ipython_7(session)

    def matcher(context: completer.CompletionContext) -> completer.SimpleMatcherResult:
        line, token = context.text_until_cursor, context.token
        words, exclusive = _complete(session, context.full_text, line, token)
        found = [completer.SimpleCompletion(word, type="keyword") for word in words]
        return {"completions": found, "suppress": exclusive and bool(found)}

    return completer.context_matcher(identifier="rejelly_nb")(matcher)


def _matcher_for_ipython_7(session: NotebookSession) -> Callable[[str], list[str]]:
    """Colab's IPython gives a matcher only the token. The cell is in the kernel's request."""
    shell: Any = session.shell

    def matcher(token: str) -> list[str]:
        request = shell.kernel.get_parent() if session.in_kernel else {}
        cell = request.get("content", {}).get("code", "")
        return _complete(session, cell, shell.Completer.text_until_cursor, token)[0]

    return matcher


def _complete(session: NotebookSession, cell: str, line: str, token: str) -> tuple[list[str], bool]:
    magic = _MAGIC_LINE.match(line)
    words: Iterable[str] = ()
    exclusive = False
    if magic and magic[1] in _FLAGS:
        words, exclusive = _on_magic_line(session, magic[1], line, token)
    elif token and _AGENT_CELL.match(cell):
        words = dir(rejelly_nb)
    return [word for word in words if word.startswith(token)], exclusive


def _on_magic_line(
    session: NotebookSession, magic: str, line: str, token: str
) -> tuple[Iterable[str], bool]:
    """The words that fit, and whether only they do."""
    namespace = session.shell.user_ns
    previous = line.removesuffix(token).split()[-1]

    def holding(attribute: str) -> list[str]:
        named = [(name, type(value)) for name, value in namespace.items() if name[0] != "_"]
        return [name for name, kind in named if hasattr(kind, attribute)]

    if token.startswith("-"):
        return _FLAGS[magic], True
    if previous in ("%model", "--model"):
        return ["local", *(f"{name}:" for name in PRESETS), *holding("calculate_cost")], True
    if previous in ("%agent", "%agent_export"):
        return holding("run_sync"), previous == "%agent_export"
    if previous in ("%%chat", "%chat"):
        return holding("run_sync"), True
    if previous in ("%trace", "%replay", "--diff"):
        return [*holding("from_events"), *(run.id[:8] for run in reversed(session.recent))], True
    return {"%cache": CACHE_WORDS, "%budget": ["off"]}.get(previous, ()), True
