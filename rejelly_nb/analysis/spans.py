"""Traces as a frame, with one row per span."""

from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import pandas as pd

from rejelly_nb.analysis.columns import attribute_columns, text_column, time_column
from rejelly_nb.analysis.sources import Source, runs_of
from rejelly_nb.core.collector import rare_collections
from rejelly_nb.core.events.tree import Span
from rejelly_nb.core.runtime.run import Run
from rejelly_nb.core.runtime.run_with import last_run

_USAGE = {
    **dict.fromkeys(("prompt_tokens", "completion_tokens", "total_tokens"), "int64"),
    **dict.fromkeys(("cost_usd", "saved_usd"), "float64"),
}


def span_frame(source: Source | None = None) -> pd.DataFrame:
    """Return one row per span of a run (by default the last), several, or a `map_agent` result.

    Tokens and cost include a span's children, so add them up within one `kind` only.

        span_frame().query("kind == 'tool:call'").groupby("name").duration_s.median()
    """
    with rare_collections():
        named = runs_of(last_run() if source is None else source)
        runs = [each for run in named for each in _expand_job(run)]
        return _frame([(run.id, span, depth) for run in runs for span, depth in _walk(run.trace)])


def _frame(found: list[tuple[str, Span, int]]) -> pd.DataFrame:
    spans = [span for _, span, _ in found]
    columns = {
        "run_id": text_column([run_id for run_id, _, _ in found]),
        "span_id": text_column([span.id for span in spans]),
        "parent_span_id": text_column([span.parent.id if span.parent else None for span in spans]),
        "depth": np.array([depth for _, _, depth in found], np.int64),
        "kind": text_column([span.kind for span in spans]),
        "name": text_column([span.name for span in spans]),
        "agent": text_column([span.agent_id for span in spans]),
        "start": time_column([span.start for span in spans]),
        "duration_s": np.array([span.duration for span in spans], float),
        "status": text_column([span.status for span in spans]),
        "error": text_column([span.error for span in spans]),
        "reused": np.array([span.data.get("reused", False) for span in spans], bool),
        **_usage_columns(spans),
        **attribute_columns([span.attributes for span in spans]),
    }
    return pd.DataFrame(columns)


def _expand_job(run: Run) -> list[Run]:
    """The runs that hold a run's spans: those of its rows if it is a job, or else itself."""
    return runs_of(filter(None, run.rows["run_id"])) if run.rows else [run]


def _walk(root: Span) -> Iterator[tuple[Span, int]]:
    depths: dict[Span | None, int] = {None: -1}
    for span in root.walk():
        depths[span] = depths[span.parent] + 1
        yield span, depths[span]


def _usage_columns(spans: Sequence[Span]) -> dict[str, Any]:
    figures = np.array(list(_figures_of(spans)), float).reshape(len(spans), len(_USAGE))
    return {name: figures[:, at].astype(dtype) for at, (name, dtype) in enumerate(_USAGE.items())}


def _figures_of(spans: Sequence[Span]) -> Iterator[tuple[float | None, ...]]:
    """A call's record belongs to every span above it, so most spans repeat their parent's sums."""
    read, figures = attrgetter(*_USAGE), ()
    for before, span in zip([None, *spans], spans, strict=False):
        if not (before and span.parent is before and len(span.records) == len(before.records)):
            figures = read(span.usage)
        yield figures
