"""What `%config Rejelly` sets."""

import os
from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from traitlets import Bool, Dict, TraitError, Unicode, validate
from traitlets.config import Configurable

from rejelly_nb.core.events.spans import check_attributes
from rejelly_nb.errors import NotJsonError


class Rejelly(Configurable):
    keep_text = Bool(
        True,
        help="Off: no prompt, reply, argument or result goes into saved views or the store.",
    ).tag(config=True)
    views = Bool(True, help="Off: cells show no trace unless asked, with %trace.").tag(config=True)
    live = Bool(True, help="Off: a cell shows only its final view, and no widget.").tag(config=True)
    attributes: "Dict[str, Any]" = Dict(
        help="Trace attributes for every run, such as {'project': 'triage'}."
    ).tag(config=True)
    notebook = Unicode(help="This notebook's name in the ledger, if not its file's.").tag(
        config=True
    )

    @validate("attributes")
    def _check_attributes(self, proposal: Any) -> dict[str, Any]:
        try:
            return check_attributes(proposal.value)
        except NotJsonError as error:
            raise TraitError(str(error)) from None


def notebook_name(shell: InteractiveShell) -> str | None:
    """The name of the notebook's file, which VS Code and Jupyter's server tell their kernels."""
    path = shell.user_ns.get("__vsc_ipynb_file__") or os.environ.get("JPY_SESSION_NAME")
    return str(path).replace("\\", "/").rpartition("/")[2] if path else None
