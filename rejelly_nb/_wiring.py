"""Connects the core to the layers above it, which are imported only when first used."""

from importlib import import_module
from typing import TYPE_CHECKING

from rejelly_nb import models, render
from rejelly_nb.core.events.bus import get_event_bus
from rejelly_nb.core.events.types import REJECTED, USAGE
from rejelly_nb.core.runtime.host import host
from rejelly_nb.store.recorder import recorder

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

host.resolve_model = lambda spec: models.resolve_model(spec)
host.reply_lengths = recorder.reply_lengths
host.show = lambda value: render.bundle(value)
host.save = lambda value, path: render.save(value, path)
get_event_bus().subscribe(USAGE.name, recorder.note_usage)
get_event_bus().subscribe(REJECTED.name, recorder.note_rejection)


def load_ipython_extension(shell: "InteractiveShell") -> None:
    import_module("rejelly_nb.notebook.extension").load(shell)


def unload_ipython_extension(shell: "InteractiveShell") -> None:
    import_module("rejelly_nb.notebook.extension").unload(shell)
