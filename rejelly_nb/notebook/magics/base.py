from typing import Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics

from rejelly_nb import tracing
from rejelly_nb.core.run import Run
from rejelly_nb.errors import RunNotFoundError
from rejelly_nb.notebook.lines import is_expression
from rejelly_nb.notebook.session import NotebookSession


class SessionMagics(Magics):
    shell: InteractiveShell

    def __init__(self, session: NotebookSession) -> None:
        super().__init__(session.shell)
        session.shell.configurables.pop()  # itself, as `%config` should list Rejelly alone
        self.session = session

    def find_run(self, magic: str, text: str | None) -> Run:
        """The last run, or one named by a variable, an expression, its id or a file."""
        recent, namespace = self.session.recent, self.shell.user_ns
        if text is None:
            if not recent:
                raise UsageError(f"{magic}: nothing has run in this kernel yet.")
            return recent[-1]
        found: Any = text
        if text.partition("[")[0].partition("(")[0].partition(".")[0] in namespace:
            found = eval(text, namespace) if is_expression(text) else text
        elif text == "last_run()":
            return self.find_run(magic, None)
        if isinstance(found, Run):
            return found
        for run in reversed(recent):
            if run.value is found or (isinstance(found, str) and run.id.startswith(found)):
                return run  # `first = %agent …` holds the run's value, and means the run
        try:
            return tracing.load_run(str(found))
        except (RunNotFoundError, OSError):
            raise UsageError(
                f"{magic}: {text} is not a run. Give a run, its id or a .jsonl file."
            ) from None
