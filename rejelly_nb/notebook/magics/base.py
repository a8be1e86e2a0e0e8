"""What the magics share: the session, and finding the run that a line names."""

import re
from contextlib import suppress
from os import PathLike
from typing import Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics

from rejelly_nb import tracing
from rejelly_nb.core.runtime.run import Run
from rejelly_nb.errors import RunNotFoundError
from rejelly_nb.notebook.compiler.flags import is_expression
from rejelly_nb.notebook.session import NotebookSession
from rejelly_nb.render.jobs import why_never_ran


class SessionMagics(Magics):
    shell: InteractiveShell

    def __init__(self, session: NotebookSession) -> None:
        super().__init__(session.shell)
        # Removes this object, so that `%config` lists only Rejelly.
        session.shell.configurables.pop()
        self.session = session

    def find_run(self, magic: str, text: str | None) -> Run:
        """The last run, or one named by a variable, an expression, its id or a file."""
        recent = self.session.recent
        if text is None or text == "last_run()":
            if not recent:
                raise UsageError(
                    f"{magic}: nothing has run in this kernel yet. For an earlier run, give its id "
                    "from usage_frame(history=True)."
                )
            return recent[-1]
        found = self._evaluated(magic, text)
        if isinstance(found, Run):
            return found
        if "run_id" in text and _is_missing(found):
            why = self._why_it_never_ran(magic, text)
            raise UsageError(f"{magic}: that row never ran, so it has no trace. {why}")
        if found is not text and (matching := [run for run in recent if run.value is found]):
            return self._run_that_set(magic, text, matching)
        if isinstance(found, str | PathLike) and found:
            if begun := [run for run in recent if run.id.startswith(str(found))]:
                return begun[-1]
            with suppress(RunNotFoundError, OSError):
                return tracing.load_run(found)
        has_rows = hasattr(found, "run_id") or hasattr(found, "mistakes")
        advice = f" For its rows: %trace {text} --explore" if has_rows else ""
        raise UsageError(
            f"{magic}: {text} is not a run. Give a run, its id or a .jsonl file.{advice}"
        )

    def _evaluated(self, magic: str, text: str) -> Any:
        """The value of an expression over the notebook's variables. Other text stays as it is."""
        namespace = self.shell.user_ns
        first_name = re.split(r"\W", text)[0]
        if first_name not in namespace or text.endswith(".jsonl") or not is_expression(text):
            return text
        try:
            return eval(text, namespace)
        except Exception as error:
            raise UsageError(f"{magic}: in {text}, {type(error).__name__}: {error}") from None

    def _why_it_never_ran(self, magic: str, text: str) -> str:
        """Read the row's other columns with the expression that was to give its `run_id`."""
        with suppress(UsageError):
            status, error = (
                self._evaluated(magic, text.replace("run_id", column))
                for column in ("run_status", "run_error")
            )
            if isinstance(status, str):
                return why_never_ran(status, error)
        return "Its run_status and run_error say why."

    def _run_that_set(self, magic: str, name: str, runs: list[Run]) -> Run:
        """Of several runs that returned the variable's value, pick the one whose cell set it."""
        variable = re.escape(name)
        binds = re.compile(rf"\b{variable} *= *(%|await\b|.*run_sync)|--out[ =]{variable}\b")
        sources = self.session.sources
        if bound := [run for run in runs if binds.search(sources.get(run, ""))]:
            last = bound[-1].cell
            runs = [run for run in bound if run.cell == last]
        if len(runs) > 1:
            ids = ", ".join(run.id[:8] for run in runs[-5:])
            raise UsageError(f"{magic}: several runs gave the value of {name}. Choose one: {ids}.")
        return runs[0]


def _is_missing(value: Any) -> bool:
    """Whether it is None, NaN or `pd.NA`, without importing pandas."""
    return value is None or isinstance(value, float) or type(value).__name__ == "NAType"
