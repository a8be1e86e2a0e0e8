"""Loading and unloading. All that loading does is undone in one place."""

import sys
from contextlib import ExitStack, suppress
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from rejelly_nb.core.events.bus import get_event_bus
from rejelly_nb.core.events.types import USAGE
from rejelly_nb.core.runtime.host import host
from rejelly_nb.notebook.compiler.transform import AwaitMagics, keep_body_as_typed
from rejelly_nb.notebook.kernel.outputs import follow_outputs
from rejelly_nb.notebook.kernel.parents import loses_parents, mended_set_parent
from rejelly_nb.notebook.kernel.tracebacks import shorten_tracebacks
from rejelly_nb.notebook.magics.agents import AgentMagics
from rejelly_nb.notebook.magics.base import SessionMagics
from rejelly_nb.notebook.magics.completion import make_matcher
from rejelly_nb.notebook.magics.costs import CostMagics
from rejelly_nb.notebook.magics.hook_help import with_hooks
from rejelly_nb.notebook.magics.setup import SetupMagics
from rejelly_nb.notebook.magics.traces import TraceMagics
from rejelly_nb.notebook.panel.feed import attach as attach_panel
from rejelly_nb.notebook.session import NotebookSession
from rejelly_nb.store.recorder import recorder
from rejelly_nb.store.redact import privacy

_undo = ExitStack()


def load(shell: InteractiveShell) -> None:
    unload(shell)
    # The session outlives a reload: the cap, and what was spent under it, must not be lost.
    if "rejelly" not in shell.meta:
        shell.meta.rejelly = NotebookSession(shell)
    session = shell.meta.rejelly
    _set(host, "session", session)
    _set(recorder, "stores_every_run", True)
    _set(privacy, "keep_text", session.settings.keep_text)
    session.settings.observe(_follow_keep_text, "keep_text")
    _undo.callback(session.settings.unobserve, _follow_keep_text, "keep_text")
    _undo.callback(get_event_bus().subscribe(USAGE.name, session.note_usage))
    _undo.callback(follow_outputs(shell))
    _undo.callback(session.follow_cells())
    shell.events.register("pre_execute", follow := session.conversations.follow_edits)
    _undo.callback(shell.events.unregister, "pre_execute", follow)
    _undo.callback(attach_panel(session))
    for magics in (AgentMagics, CostMagics, SetupMagics, TraceMagics):
        _register(shell, magics(session))
    _insert(shell.configurables, session.settings)
    _insert(shell.input_transformers_cleanup, keep_body_as_typed)
    _insert(shell.input_transformers_post, AwaitMagics(shell, session.is_between_cells))
    _insert(shell.Completer.custom_matchers, make_matcher(session))
    _set(shell, "_object_find", with_hooks(shell._object_find))
    _undo.callback(shorten_tracebacks(shell, session.was_stopped))
    if loses_parents(kernel := getattr(shell, "kernel", None)):
        _set(kernel, "set_parent", mended_set_parent(kernel))
    _allow_widgets_in_colab()


def unload(shell: InteractiveShell) -> None:
    _undo.close()


def _allow_widgets_in_colab() -> None:
    """The first widget would do this, but only for its own thread, which may be a view's.

    It is not undone, since other libraries' widgets rely on it too.
    """
    if output := sys.modules.get("google.colab.output"):
        output.enable_custom_widget_manager()


def _follow_keep_text(change: Any) -> None:
    privacy.keep_text = change.new


def _set(target: object, name: str, value: object) -> None:
    _undo.callback(setattr, target, name, getattr(target, name))
    setattr(target, name, value)


def _insert(items: list[Any], item: object) -> None:
    def remove() -> None:
        with suppress(ValueError):
            items.remove(item)

    items.insert(0, item)
    _undo.callback(remove)


def _register(shell: InteractiveShell, magics: SessionMagics) -> None:
    manager = shell.magics_manager
    manager.register(magics)
    _undo.callback(manager.registry.pop, type(magics).__name__, None)
    for kind, functions in magics.magics.items():
        for name in functions:
            _undo.callback(manager.magics[kind].pop, name, None)
