"""Finding the usage records of whatever a user names."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress
from typing import Any

import pandas as pd

from rejelly_nb.core.budget.usage import UsageItem, UsageStats
from rejelly_nb.core.runtime.run import Run
from rejelly_nb.store.ledger import FIELDS, ROW, Batch, batch_of, ledger
from rejelly_nb.store.store import is_job, open_store
from rejelly_nb.tracing.load import load_run

Source = Run | UsageStats | pd.DataFrame | str | Iterable["Source"]


def batches_of(source: Source | None, history: bool) -> Iterable[Batch]:
    if source is None:
        return open_store().usage_batches() if history else ledger.batches()
    if isinstance(source, UsageStats):
        return [batch_of(map(_record_of_item, source.items))]
    if isinstance(source, pd.DataFrame):
        return _search(set(run_ids(source)), row_ids)
    runs = runs_of(source)
    jobs = {run.id for run in runs if is_job(run)}
    # By identity, as an inner run shares its events with the runs around it.
    events = {id(e): e for run in runs if run.id not in jobs for e in run.events}.values()
    own = batch_of(event.data for event in events if event.type == "budget:update")
    return [own, *_search(jobs, lambda batch: batch["root_id"])]


def runs_of(source: Source) -> list[Run]:
    """The runs that a source names, each once."""
    if isinstance(source, Run):
        return [source]
    if isinstance(source, str):
        return [load_run(source)]
    if isinstance(source, pd.DataFrame):
        return runs_of(run_ids(source))
    if not isinstance(source, Iterable):
        raise TypeError(
            f"Give a run, a run id, several of those or a map_agent result, not {source!r:.60}."
        )
    return list({run.id: run for part in source for run in runs_of(part)}.values())


def run_ids(frame: pd.DataFrame) -> list[str]:
    if "run_id" not in frame:
        raise ValueError("This frame has no run_id column, so it is not a result of map_agent.")
    return list(frame["run_id"].dropna().unique())


def row_ids(batch: Batch) -> list[str]:
    """For each record, the run of its job's row, or else its own run."""
    pairs = zip(batch["attributes"], batch["run_id"], strict=True)
    return [attributes.get(ROW, run_id) for attributes, run_id in pairs]


def _search(ids: set[str], ids_in: Callable[[Batch], Sequence[str]]) -> Iterator[Batch]:
    """Records by id: from this process where it has any, and from the store for the rest."""
    for batches in (ledger.batches, open_store().usage_batches):
        if not ids:
            return
        found: set[str] = set()
        for batch in batches():
            present = ids_in(batch)
            if any(wanted := [id in ids for id in present]):
                found.update(present)
                yield {name: list(compress(values, wanted)) for name, values in batch.items()}
        ids = ids - found


def _record_of_item(item: UsageItem) -> dict[str, Any]:
    """Totals can't be taken apart, so one record stands for all of an item's."""
    tokens, is_model = item.tokens, item.type == "model"
    return dict.fromkeys(FIELDS) | {
        "type": item.type,
        "provider": item.provider,
        item.type: item.name,
        "prompt_tokens": tokens.prompt,
        "completion_tokens": tokens.completion,
        "cache_read_tokens": tokens.cache_read,
        "cache_write_tokens": tokens.cache_write,
        "reasoning_tokens": tokens.reasoning,
        "quantity": item.count - item.reused if is_model else item.quantity,
        "unit": "call" if is_model else item.unit,
        "costs": None if item.unpriced else item.costs,
        "saved_nano_usd": item.saved_nano_usd,
        "estimated": item.estimated > 0,
        "reused": item.reused == item.count,
        "attributes": {},
    }
