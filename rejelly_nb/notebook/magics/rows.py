"""Showing the rows of a result for `%trace --explore`. It is apart, as it loads pandas."""

import pandas as pd
from IPython.core.error import UsageError
from IPython.display import display

from rejelly_nb import widgets
from rejelly_nb.analysis.row_table import RowTable
from rejelly_nb.analysis.rows import rows_of
from rejelly_nb.core.runtime.run import Run
from rejelly_nb.evaluation.comparison import Comparison
from rejelly_nb.evaluation.estimate import Estimate
from rejelly_nb.jobs.tables import as_pandas


def show_rows(value: object, text: str | None, in_kernel: bool) -> bool:
    """Return whether the value has rows to show."""
    if (rows := _rows_in(value)) is None:
        return False
    if "run_id" not in rows:
        raise UsageError(
            f"%trace: {text} has no run_id column. Give the result of map_agent or compare."
        )
    if in_kernel:
        display(widgets.RowsWidget(rows))
    else:
        display(RowTable(rows).still(), raw=True)
    return True


def _rows_in(value: object) -> pd.DataFrame | None:
    match value:
        case Run():
            return rows_of(value)
        case Comparison():
            return value.rows
        case Estimate():
            return value.pilot
    return pd.DataFrame(as_pandas(value)) if hasattr(type(value), "columns") else None  # type: ignore[arg-type]
