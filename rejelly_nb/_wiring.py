"""Where the layers are joined. Each loads on first use, so importing the package costs little."""

from importlib import import_module
from os import PathLike
from typing import TYPE_CHECKING, Any, cast

from rejelly_nb import models, render, tracing
from rejelly_nb.core.budget.usage import UsageRecord
from rejelly_nb.core.events.bus import get_event_bus
from rejelly_nb.core.runtime.host import host
from rejelly_nb.store.breakdown import everything
from rejelly_nb.store.ledger import ledger

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from rejelly_nb.core.llm.adapter import ModelAdapter
    from rejelly_nb.core.runtime.run import Run


class _Services:
    def resolve_model(self, spec: str) -> "ModelAdapter":
        return models.resolve_model(spec)

    def build_trace(self, run: "Run") -> "tracing.Span":
        return tracing.Span.root_of(run.events)

    def show(self, value: Any) -> dict[str, str]:
        return render.bundle(value)

    def save(self, run: "Run", path: str | PathLike[str]) -> None:
        render.save_run(run, path)


host.services = _Services()
get_event_bus().subscribe("budget:update", ledger.add)
get_event_bus().subscribe("budget:update", lambda e: everything.add(cast(UsageRecord, e.data)))


def load_ipython_extension(shell: "InteractiveShell") -> None:
    import_module("rejelly_nb.notebook.extension").load(shell)


def unload_ipython_extension(shell: "InteractiveShell") -> None:
    import_module("rejelly_nb.notebook.extension").unload(shell)
