"""The one widget under all views: it shows rendered HTML, and reports clicks."""

from collections.abc import Callable
from importlib.resources import files
from typing import Any

import anywidget
import traitlets

from rejelly_nb.render.page import stylesheet

STATIC = files(__package__) / "static"
STYLES = stylesheet() + (STATIC / "controls.css").read_text("utf-8")


class HtmlWidget(anywidget.AnyWidget):
    _esm = (STATIC / "view.js").read_text("utf-8")
    _css = STYLES

    html = traitlets.Unicode().tag(sync=True)

    def __init__(self, on_action: Callable[[dict[str, Any]], None] | None = None, **kwargs: Any):
        kwargs.setdefault("layout", {"width": "100%"})
        super().__init__(**kwargs)
        if on_action:
            self.on_msg(lambda _widget, content, _buffers: on_action(content))

    def show(self, html: str) -> int:
        """Replace what is shown, and return how much had to be sent."""
        changed, self.html = html != self.html, html
        return len(html) if changed else 0

    def close(self) -> None:
        if layout := self._trait_values.get("layout"):  # the layout is a separate widget to close
            layout.close()
        super().close()
