"""The magic that shows runs."""

from importlib import import_module
from os import PathLike

from IPython.core.error import UsageError
from IPython.core.magic import line_magic, magics_class, no_var_expand
from IPython.display import display

from rejelly_nb import tracing, widgets
from rejelly_nb.core.events.types import AGENT, AgentStart
from rejelly_nb.core.runtime.run import Run
from rejelly_nb.core.values.json import library_of
from rejelly_nb.notebook.compiler.flags import Flags
from rejelly_nb.notebook.magics.base import SessionMagics

TRACE_FLAGS = Flags("%trace").add("run", nargs="?").add("--diff", nargs="?", const="")
TRACE_FLAGS.switch("--explore")


@magics_class
class TraceMagics(SessionMagics):
    @no_var_expand
    @line_magic
    def trace(self, line: str) -> None:
        """Show a run: the last, or one given as a variable, an id or a .jsonl file.

          %trace
          %trace --diff
          %trace out --explore

        --diff [OTHER]    what changed since OTHER; by default, the same agent's run before, on the
                          same input if there is one
        --explore         all of it, with search and a failures-only filter; or for the result of
                          map_agent or compare, a table of its rows
        """
        flags = TRACE_FLAGS.read(line)
        if flags.diff is not None and flags.explore:
            raise UsageError("%trace: choose --diff or --explore.")
        if flags.explore:
            self._explore(flags.run)
            return
        run = self.find_run("%trace", flags.run)
        if flags.diff is None:
            display(run)
            return
        other = self.find_run("%trace", flags.diff) if flags.diff else self._before(run)
        display(tracing.diff_runs(*sorted([other, run], key=lambda r: r.events[0].timestamp)))

    def _explore(self, text: str | None) -> None:
        value = text and self._evaluated("%trace", text)
        is_result = library_of(value) != "builtins" and not isinstance(value, Run | PathLike)
        if is_result and self._show_rows(value, text):
            return
        run = self.find_run("%trace", text)
        if (run.kind == "job" or run.name == "comparison") and self._show_rows(run, text):
            return
        display(widgets.TraceWidget(run) if self.session.in_kernel else run)

    def _show_rows(self, value: object, text: str | None) -> bool:
        rows = import_module("rejelly_nb.notebook.magics.rows")
        return bool(rows.show_rows(value, text, self.session.in_kernel))

    def _before(self, run: Run) -> Run:
        """The same agent's latest run on the same input, or failing that on any."""
        began = run.events[0].timestamp
        earlier = [other for other in self.session.recent if other.events[0].timestamp < began]
        if alike := [other for other in reversed(earlier) if _subject(other) == _subject(run)]:
            return next((other for other in alike if _inputs(other) == _inputs(run)), alike[0])
        raise UsageError(
            f"%trace: no earlier run of {', '.join(_subject(run)[1])} to compare with. "
            "Name one: --diff OTHER"
        )


def _subject(run: Run) -> tuple[str, list[str]]:
    """A run's kind, and the agents that it called. Its name alone may be just "run"."""
    return run.kind, sorted({call["name"] for call in _own_calls(run)}) or [run.name]


def _inputs(run: Run) -> list[tuple[object, int | None]]:
    """The arguments of each call, and its turn if it was part of a conversation."""
    return [
        (call["arguments"], call["chat"]["turn"] if "chat" in call else None)
        for call in _own_calls(run)
    ]


def _own_calls(run: Run) -> list[AgentStart]:
    return [call for call in AGENT.start.data_in(run.events) if "/" not in call["path"]]
