"""The magic that shows the cost report."""

from IPython.core.error import UsageError
from IPython.core.magic import line_magic, magics_class, no_var_expand
from IPython.display import display

import rejelly_nb
from rejelly_nb.errors import RunNotFoundError
from rejelly_nb.notebook.compiler.flags import Flags
from rejelly_nb.notebook.magics.base import SessionMagics

COSTS_FLAGS = Flags("%costs").add("source", nargs="?").add("--since")
COSTS_FLAGS.add("--stores", nargs="+").add("--save")


@magics_class
class CostMagics(SessionMagics):
    @no_var_expand
    @line_magic
    def costs(self, line: str) -> None:
        """Show where the money went, and where to save: in the store, a run or a job's result.

          %costs --since 7d
          %costs out

        --since AGE       such as 12h, 7d or 2027-01-31
        --stores PATH …   read these stores; a path may be a glob
        --save FILE       also write it as one .html page
        """
        flags = COSTS_FLAGS.read(line)
        source = flags.source and self._evaluated("%costs", flags.source)
        try:
            report = rejelly_nb.cost_report(source, since=flags.since, stores=flags.stores)
            if flags.save:
                report.save(flags.save)
        except (OSError, RunNotFoundError, TypeError, ValueError) as error:
            raise UsageError(f"%costs: {_as_flags(str(error))}") from None
        display(report)


def _as_flags(message: str) -> str:
    return message.replace("since=", "--since ").replace("stores=", "--stores ")
