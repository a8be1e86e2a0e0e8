"""Tab completion on our magics' lines, and in the bodies of `%%agent` and `%%prompt` cells."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from IPython.core import completer

import rejelly_nb
from rejelly_nb.models.presets import PRESETS
from rejelly_nb.models.suggestions import CURRENT_MODELS
from rejelly_nb.notebook import compiler
from rejelly_nb.notebook.compiler.header import AGENT_FLAGS, PROMPT_FLAGS, parameters_in
from rejelly_nb.notebook.magics.agents import CALL_FLAGS, EXPORT_FLAGS, REPLAY_FLAGS
from rejelly_nb.notebook.magics.chat import CHAT_FLAGS, TRANSCRIPT_FLAGS
from rejelly_nb.notebook.magics.costs import COSTS_FLAGS
from rejelly_nb.notebook.magics.hook_help import hook_keywords
from rejelly_nb.notebook.magics.setup import BUDGET_FLAGS, CACHE_FLAGS, CACHE_WORDS, MODEL_FLAGS
from rejelly_nb.notebook.magics.traces import TRACE_FLAGS
from rejelly_nb.notebook.session import NotebookSession
from rejelly_nb.store.ledger import ledger

_PARSERS = (
    *(AGENT_FLAGS, PROMPT_FLAGS, CALL_FLAGS, EXPORT_FLAGS, CHAT_FLAGS, TRANSCRIPT_FLAGS),
    *(BUDGET_FLAGS, CACHE_FLAGS, MODEL_FLAGS, COSTS_FLAGS, REPLAY_FLAGS, TRACE_FLAGS),
)
_FLAGS = {parser.prog: parser.names for parser in _PARSERS}
_FLAGS |= {"%equip_scope": ["--clear"], "%equip_resource": ["--clear"]}
_MAGIC_LINE = re.compile(r"\s*(?:[\w, ]+=\s*)?(%%?\w+)\s")
_HEADER = re.compile(r"(?:\s*#.*\n)*\s*%%(agent|prompt)\b(.*)")
_WORD = re.compile(r"(?<![\w.:/-])[\w.:/-]*+$")
_NAME = re.compile(r"(?<![\w.])[\w.]*+$")
_TOOL_LIST = re.compile(r"""--tools[ =]["']?(?:[\w.]+, ?)*$""")


def make_matcher(session: NotebookSession) -> Any:
    if not hasattr(completer, "context_matcher"):
        return _matcher_for_ipython_7(session)

    def matcher(context: completer.CompletionContext) -> completer.SimpleMatcherResult:
        lines = [*context.full_text.split("\n")[: context.cursor_line], context.text_until_cursor]
        words, exclusive = _complete(session, "\n".join(lines), context.token)
        found = [completer.SimpleCompletion(word, type="keyword") for word in words]
        return {"completions": found, "suppress": exclusive and bool(found)}

    return completer.context_matcher(identifier="rejelly_nb")(matcher)


def _matcher_for_ipython_7(session: NotebookSession) -> Callable[[str], list[str]]:
    """Colab's IPython gives a matcher only the token. The cell is in the kernel's request."""
    shell: Any = session.shell

    def matcher(token: str) -> list[str]:
        request = shell.kernel.get_parent() if session.in_kernel else {}
        content = request.get("content", {})
        typed = content.get("code", "")[: content.get("cursor_pos")]
        return _complete(session, typed or shell.Completer.text_until_cursor, token)[0]

    return matcher


def _complete(session: NotebookSession, typed: str, token: str) -> tuple[list[str], bool]:
    """What may replace IPython's token, at the end of the cell's text up to the cursor.

    A word is not always that token, which ends at the colon of a model string.
    """
    line = typed.rpartition("\n")[2]
    magic = _MAGIC_LINE.match(line)
    word = found[0] if (found := (_WORD if magic else _NAME).search(line)) else ""
    before = typed.removesuffix(word)
    header = _HEADER.match(before)
    if header and header[1] == "prompt" and _is_in_a_tag(before):
        words, exclusive = _in_template(session, header[2]), True
    elif magic and magic[1] in _FLAGS:
        words, exclusive = _on_magic_line(session, magic[1], line.removesuffix(word), word)
    else:
        words, exclusive = hook_keywords(before, session.shell.user_ns), False
        if word and header and header[1] == "agent":
            words = [*words, *parameters_in(header[2]), *dir(rejelly_nb)]
    start = len(typed) - len(token)
    return [(before + each)[start:] for each in words if each.startswith(word)], exclusive


def _is_in_a_tag(text: str) -> bool:
    return max(map(text.rfind, ("{{", "{%"))) > max(map(text.rfind, ("}}", "%}")))


def _in_template(session: NotebookSession, header: str) -> Iterable[str]:
    return dict.fromkeys([*parameters_in(header), *compiler.prompt_variables(session.shell)])


def _on_magic_line(
    session: NotebookSession, magic: str, before: str, word: str
) -> tuple[Iterable[str], bool]:
    """The words that fit, and whether only they do."""
    namespace = session.shell.user_ns
    previous = before.split()[-1].rstrip("=")

    def holding(attribute: str) -> list[str]:
        named = [(name, type(value)) for name, value in namespace.items() if name[0] != "_"]
        return [name for name, kind in named if hasattr(kind, attribute)]

    if word.startswith("-"):
        return _FLAGS[magic], True
    if _TOOL_LIST.search(before):
        return _functions(session), True
    if previous in ("%model", "--model") and word.partition(":")[0] in PRESETS and ":" in word:
        return _models(word), True
    if previous in ("%model", "--model"):
        return ["local", *(f"{name}:" for name in PRESETS), *holding("calculate_cost")], True
    if previous in ("%agent", "%agent_export"):
        return holding("run_sync"), previous == "%agent_export"
    if previous in ("%%chat", "%chat"):
        return holding("run_sync"), True
    if previous in ("%trace", "%replay", "--diff"):
        return [*holding("from_events"), *(run.id[:8] for run in reversed(session.recent))], True
    return {"%cache": CACHE_WORDS, "%budget": ["off"]}.get(previous, ()), True


def _functions(session: NotebookSession) -> list[str]:
    """The user's functions, tools and agents."""
    others = {*session.shell.user_ns_hidden, *dir(rejelly_nb)}
    return [
        name
        for name, value in session.shell.user_ns.items()
        if callable(value) and not (isinstance(value, type) or name[0] == "_" or name in others)
    ]


def _models(word: str) -> list[str]:
    """The provider's current models, and any other of its models that this kernel has used."""
    provider = word.partition(":")[0]
    items = (item for usage in ledger.totals().values() for item in usage.items)
    used = (item.name for item in items if item.provider == provider and item.total_tokens)
    names = dict.fromkeys([*CURRENT_MODELS.get(provider, ()), *used])
    fitting = [model for name in names if (model := f"{provider}:{name}").startswith(word)]
    return fitting or [word]  # with nothing from us, IPython would offer Python's names
