"""What one arm got wrong: the rows, and which labels it confused."""

import pandas as pd

from rejelly_nb.analysis.rows import answers_in
from rejelly_nb.render.confusion import heat_map
from rejelly_nb.render.page import render_view

FAILED, EMPTY = "(failed)", "(none)"
_MOST_LABELS = 2_000


class Confusion(pd.DataFrame):
    """Counts of rows by label and answer. It shows as a heat map, and is otherwise a DataFrame."""

    def _repr_html_(self) -> str:
        return render_view("confusion.html", heat_map(self))


def mistakes_in(rows: pd.DataFrame, data: pd.DataFrame) -> pd.DataFrame:
    """`rows` are one arm's, in the order of the data. They are matched by place, not by label."""
    wrong = rows["run_mistake"].to_numpy().nonzero()[0]
    worst_first = wrong[rows["run_score"].to_numpy()[wrong].argsort(kind="stable")]
    # The fields of other arms' answers are empty in this one's.
    fields = answers_in(rows).dropna(axis=1, how="all")
    is_whole = list(fields) == ["value"] or (fields.shape[1] < 2 and "run_answer" in rows)
    answers = {} if is_whole else {f"answer.{name}": each for name, each in fields.items()}
    if is_whole or "run_answer" in rows:
        answers = {"answer": rows["run_answer" if "run_answer" in rows else "value"]} | answers
    columns = answers | {name: rows[name] for name in ("run_score", "run_error", "run_id")}
    taken = {*data.columns, *data.index.names}
    named = {
        f"run_{name}" if name in taken and name in answers else name: column.array[worst_first]
        for name, column in columns.items()
    }
    return data.iloc[worst_first].assign(**named)


def confusion_in(rows: pd.DataFrame, suffix: str) -> Confusion:
    """`suffix` picks one of several scores."""
    scored = rows[rows[f"run_score{suffix}"].notna().to_numpy()].reset_index(drop=True)
    labels, answers = (scored[f"run_{part}{suffix}"].astype(object) for part in ("label", "answer"))
    names = sorted({*labels, *answers.dropna()})
    if len(names) > _MOST_LABELS:
        raise ValueError(
            f"There are {len(names):,} different labels and answers, and a confusion takes up to "
            f"{_MOST_LABELS:,}. Use mistakes() to read them."
        )
    answers = answers.mask(answers.isna(), EMPTY).mask(scored["run_status"].eq("error"), FAILED)
    counts = pd.DataFrame({"label": labels, "answer": answers}).value_counts(sort=False)
    others = [name for name in (EMPTY, FAILED) if answers.eq(name).any() and name not in names]
    table = counts.unstack(fill_value=0).reindex(names, columns=names + others, fill_value=0)
    return Confusion(table.astype("int64").rename_axis(index="label", columns="answer"))
