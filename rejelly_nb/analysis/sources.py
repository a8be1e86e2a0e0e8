"""Finding the usage records of a run, a run id, a job's result or several of these."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Any, Protocol, runtime_checkable

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from rejelly_nb.analysis.periods import AGE, Since
from rejelly_nb.core.budget.totals import UsageStats
from rejelly_nb.core.budget.usage import LONG_WRITES, TOKEN_FIELDS
from rejelly_nb.core.runtime.run import Run
from rejelly_nb.store.ledger import ledger
from rejelly_nb.store.others import Stores, histories
from rejelly_nb.store.spool import FIELDS, Batch, batch_of, filtered
from rejelly_nb.tracing.load import load_run


@runtime_checkable
class Compared(Protocol):
    """The result of `compare`, which is in a layer above this one."""

    @property
    def run_ids(self) -> Sequence[str]: ...


Source = Run | UsageStats | pd.DataFrame | Compared | str | Iterable["Source"]

_LONGEST_AGE = 4  # longer ones, such as "1234567d", may be the start of an id


def reads_stores(
    source: Source | None, history: bool, since: Since | None, stores: Stores | None
) -> bool:
    if source is not None and stores is not None:
        raise ValueError("Give a source or `stores`, not both. To choose rows, filter the frame.")
    return source is None and (history or since is not None or stores is not None)


def stored_batches(since: float, stores: Stores | None) -> Iterator[Batch]:
    with histories(stores) as found:
        for history in found:
            yield from history.batches("time >= :since", since=since)


def with_unstored(stored: Iterable[Batch], since: float) -> Iterator[Batch]:
    """The stored records, and then this process's others. A script stores only those of jobs."""
    seen = [np.array([], np.int64)]
    for batch in stored:
        seen.append(_identities(batch))
        yield batch
    known = pd.Index(np.concatenate(seen)).unique()
    for batch in ledger.records():
        is_unstored = known.get_indexer(pd.Index(_identities(batch))) < 0
        yield filtered(batch, (is_unstored & (np.array(batch["time"]) >= since)).tolist())


def _identities(batch: Batch) -> NDArray[np.int64]:
    return np.fromiter(map(hash, zip(batch["time"], batch["run_id"], strict=True)), np.int64)


def batches_of(source: Source | None) -> Iterable[Batch]:
    if source is None:
        return ledger.records()
    if isinstance(source, UsageStats):
        return [batch_of(record for item in source.items for record in _records_of_item(item))]
    if isinstance(source, pd.DataFrame | Compared):
        return ledger.records_of_rows(run_ids(source))
    return ledger.records_of_runs(runs_of(source))


def runs_of(source: Source) -> list[Run]:
    """The runs that a source names, each once."""
    if isinstance(source, Run):
        return [source]
    if isinstance(source, str):
        if AGE.fullmatch(source) and len(source) <= _LONGEST_AGE:
            raise ValueError(f"{source!r} is too short for a run's id. Write since={source!r}.")
        if source.endswith(".sqlite"):
            raise ValueError(f"{source!r} is a store, not a run. Write stores={source!r}.")
        return [load_run(source)]
    if isinstance(source, pd.DataFrame | Compared):
        return runs_of(run_ids(source))
    if not isinstance(source, Iterable):
        raise TypeError(
            "Give a run, a run id, several of those, or the result of map_agent or compare, not "
            f"{source!r:.60}."
        )
    return list({run.id: run for part in source for run in runs_of(part)}.values())


def run_ids(result: pd.DataFrame | Compared) -> list[str]:
    if not isinstance(result, pd.DataFrame):
        return list(result.run_ids)
    if "run_id" not in result:
        raise ValueError("This frame has no run_id column, so it is not a result of map_agent.")
    return list(result["run_id"].dropna().unique())


def _records_of_item(item: UsageStats) -> Iterator[dict[str, Any]]:
    """The item's totals, paid and reused, since its separate records are not kept."""
    is_model = item.type == "model"
    shared: dict[str, Any] = dict.fromkeys(FIELDS) | {
        "type": item.type,
        "provider": item.provider,
        "model" if is_model else "tool": item.name,
        "unit": (item.unit or "call") if is_model else item.unit,
        "attributes": {},
    }
    tokens, reused = asdict(item.tokens), asdict(item.reused_tokens)
    if item.reused < item.count:
        yield shared | {
            **{name: tokens[name] - reused[name] for name in TOKEN_FIELDS},
            "quantity": item.call_count if is_model else item.quantity,
            "costs": None if item.unpriced else item.costs,
            "details": {
                "unconfirmed": item.unconfirmed.nano_usd,
                LONG_WRITES: tokens[LONG_WRITES] - reused[LONG_WRITES],
            },
            "saved_nano_usd": 0,
            "estimated": item.estimated > 0,
            "reused": False,
        }
    if item.reused:
        yield shared | {
            **{name: reused[name] for name in TOKEN_FIELDS},
            "quantity": item.reused,
            "costs": {},
            "details": {LONG_WRITES: reused[LONG_WRITES]},
            "saved_nano_usd": item.saved_nano_usd,
            "estimated": False,
            "reused": True,
        }
