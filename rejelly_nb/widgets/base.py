"""The one widget under all views: it shows rendered HTML, and reports clicks."""

from collections.abc import Callable
from contextlib import ExitStack
from importlib.resources import files
from time import monotonic
from typing import Any

import anywidget
import traitlets

from rejelly_nb.render.page import stylesheet
from rejelly_nb.widgets import keeper

_STATIC = files(__package__) / "static"
_STYLES = "".join((_STATIC / name).read_text("utf-8") for name in ("controls.css", "rows.css"))

Output = tuple[dict[str, Any], dict[str, Any]]


class HtmlWidget(anywidget.AnyWidget):
    """`shown_id` is the id of the widget that the page is to draw: this one, or its latest copy."""

    _esm = (_STATIC / "view.js").read_text("utf-8")
    _css = stylesheet() + _STYLES

    html = traitlets.Unicode().tag(sync=True)

    def __init__(self, on_action: Callable[[dict[str, Any]], None] | None = None, **kwargs: Any):
        self._on_action, self._copies = on_action, ExitStack()
        self._displayed, self._kept_at = False, 0.0
        kwargs.setdefault("layout", {"width": "100%"})
        super().__init__(**kwargs)
        self.shown_id: str = self.model_id
        self.on_msg(lambda _widget, message, _buffers: self._receive(message))

    def _receive(self, message: dict[str, Any]) -> None:
        if message.get("action") == "renew":
            self._renew()
        elif self._on_action:
            self._on_action(message)

    def _renew(self) -> None:
        """A reloaded page could not fetch this widget, but a new one reaches it unasked."""
        copy = _Copy(self._receive, html=self.html)
        self._copies.callback(copy.close)  # closing one early would hide the next in JupyterLab
        for name in filter(self.has_trait, ("html", "query", "failures_only")):
            self._copies.callback(traitlets.link((self, name), (copy, name)).unlink)
        self.shown_id = copy.model_id
        self._keep()

    def show(self, html: str) -> int:
        """Replace what is shown, and return how much had to be sent."""
        changed, self.html = html != self.html, html
        return len(html) if changed else 0

    def still(self) -> dict[str, str]:
        """HTML and text that stand in for the widget where it can't be shown."""
        return {"text/plain": ""}

    def _keep(self, hurry: bool = True) -> None:
        """Tell the page the latest `still`. With no hurry, it may be left for a later call."""
        is_due = hurry or monotonic() - self._kept_at > keeper.SECONDS_BETWEEN_STILLS
        if self._displayed and is_due:
            self._kept_at = monotonic()
            keeper.keep_live(self.model_id, self.shown_id, self.still())

    def output(self, view_id: str, still: dict[str, str]) -> Output:
        """The data and metadata that display it. An untrusted notebook shows `still`."""
        data, metadata = super()._repr_mimebundle_() or ({}, {})
        return data | still, metadata | keeper.label(view_id)

    def _repr_mimebundle_(self, **_: Any) -> Output:
        self._displayed, still = True, self.still()
        keeper.keep_live(self.model_id, self.shown_id, still)
        return self.output(self.model_id, still)

    def close(self) -> None:
        if self._displayed and self.comm:
            self._displayed = False
            keeper.forget(self.model_id)
        self._copies.close()
        if layout := self._trait_values.get("layout"):  # the layout is a separate widget to close
            layout.close()
        super().close()


class _Copy(HtmlWidget):
    """It has each trait that `view.js` reads, and passes every message on to its original."""

    query = traitlets.Unicode().tag(sync=True)
    failures_only = traitlets.Bool(False).tag(sync=True)

    def _receive(self, message: dict[str, Any]) -> None:
        assert self._on_action
        self._on_action(message)
