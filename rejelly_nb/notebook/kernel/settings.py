"""What `%config Rejelly` sets."""

from traitlets import Bool
from traitlets.config import Configurable


class Rejelly(Configurable):
    keep_text = Bool(
        True,
        help="Off: no prompt, reply, argument or result goes into saved views or the store.",
    ).tag(config=True)
    views = Bool(True, help="Off: cells show no trace unless asked, with %trace.").tag(config=True)
    live = Bool(True, help="Off: a cell shows only its final view, and no widget.").tag(config=True)
