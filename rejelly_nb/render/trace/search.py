"""The explorer's filters."""

from typing import Any

from rejelly_nb.core.events.tree import Span
from rejelly_nb.core.values.json import dumps
from rejelly_nb.render.trace.details import warnings_of

_NOT_SEARCHED = ("key", "behaviour", "sealed", "setup", "usage")


def matching(roots: list[Span], query: str, failures_only: bool) -> frozenset[str] | None:
    """The ids of the spans that match, and of all above them. None means no filter."""
    needle = dumps(query.strip()).decode()[1:-1].casefold()
    if not needle and not failures_only:
        return None
    found: set[str] = set()
    for span in (span for root in roots for span in root.walk()):
        if failures_only and not (span.failed or "issues" in span.data):
            continue
        if not needle or needle in _text_of(span):
            found.update(above.id for above in span.lineage())
    return frozenset(found)


def _text_of(span: Span) -> str:
    values = [value for key, value in span.data.items() if key not in _NOT_SEARCHED]
    texts = [span.name, span.id, span.attributes, values, warnings_of(span), _setup_of(span)]
    return dumps(texts).decode().casefold()


def _setup_of(span: Span) -> list[Any]:
    """What a turn offered. Tools' names are left out, so that a name finds only its calls."""
    setup = span.data.get("setup", {})
    tools = [[tool.get("description"), tool.get("parameters")] for tool in setup.get("tools") or ()]
    return [*tools, setup.get("schema") or ""]
