"""Finding a run again."""

import re
from contextlib import suppress
from os import PathLike

from rejelly_nb.core.runtime.run import Run
from rejelly_nb.core.runtime.run_with import last_run
from rejelly_nb.errors import RunNotFoundError
from rejelly_nb.store.store import open_store, scratch_store
from rejelly_nb.tracing.trace_file import read_runs

_RUN_ID = re.compile(r"[0-9a-f]{0,16}")
_SHOWN_LENGTH = 8  # views show this many characters of an id


def load_run(run: str | PathLike[str]) -> Run:
    """Return a run by its id, the start of its id, or the path of a saved `.jsonl` trace.

    load_run(out.run_id.iloc[0])
    """
    if not isinstance(run, str | PathLike):
        raise RunNotFoundError(
            f"load_run takes a run id or a path, not {run!r:.60}. A row that never ran has no id."
        )
    if not isinstance(run, str) or not _RUN_ID.fullmatch(run.strip()):
        return read_runs(run)[-1]
    run = run.strip()
    with suppress(RunNotFoundError):
        if last_run().id == run:
            return last_run()
    if len(run) >= _SHOWN_LENGTH:  # a shorter start might also fit runs in the store
        with suppress(RunNotFoundError):
            return scratch_store().load_run(run)
    return open_store().load_run(run)
