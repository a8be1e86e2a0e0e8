"""The magic that shows runs."""

from IPython.core.error import UsageError
from IPython.core.magic import line_magic, magics_class, no_var_expand
from IPython.display import display

from rejelly_nb import tracing, widgets
from rejelly_nb.core.events.types import AGENT
from rejelly_nb.core.runtime.run import Run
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

        --diff [OTHER]    what changed since OTHER; by default, the same agent's run before
        --explore         all of it, with search and a failures-only filter
        """
        flags = TRACE_FLAGS.read(line)
        if flags.diff is not None and flags.explore:
            raise UsageError("%trace: choose --diff or --explore.")
        run = self.find_run("%trace", flags.run)
        if flags.diff is not None:
            other = self.find_run("%trace", flags.diff) if flags.diff else self._before(run)
            ordered = sorted([other, run], key=lambda each: each.events[0].timestamp)
            display(tracing.diff_runs(*ordered))
        else:
            display(widgets.TraceWidget(run) if flags.explore and self.session.in_kernel else run)

    def _before(self, run: Run) -> Run:
        began = run.events[0].timestamp
        earlier = [other for other in self.session.recent if other.events[0].timestamp < began]
        for other in reversed(earlier):
            if _subject(other) == _subject(run):
                return other
        raise UsageError(
            f"%trace: no earlier run of {', '.join(_subject(run)[1])} to compare with. "
            "Name one: --diff OTHER"
        )


def _subject(run: Run) -> tuple[str, list[str]]:
    """A run's kind, and the agents that it called. Its name alone may be just "run"."""
    called = {data["name"] for data in AGENT.start.data_in(run.events) if "/" not in data["path"]}
    return run.kind, sorted(called) or [run.name]
