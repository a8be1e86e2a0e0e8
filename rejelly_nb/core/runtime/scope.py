"""Laying new values over a scope."""

import enum
from collections.abc import Mapping
from typing import Any, Final

from rejelly_nb.core.values.json import copy_json
from rejelly_nb.core.values.preview import preview
from rejelly_nb.errors import NotJsonError


class _Unset(enum.Enum):
    UNSET = "UNSET"

    def __repr__(self) -> str:
        return "UNSET"


UNSET: Final = _Unset.UNSET
"""As a scope value, this hides the key."""


def with_layer(scope: Mapping[str, Any], layer: Mapping[str, Any]) -> dict[str, Any]:
    """A new scope, with the layer checked, copied and laid on top."""
    if not isinstance(layer, Mapping):
        raise NotJsonError(f"A scope is a mapping or keywords, not {type(layer).__name__}.")
    given = {key: value for key, value in layer.items() if value is not UNSET}
    kept = {key: value for key, value in scope.items() if layer.get(key) is not UNSET}
    checked: dict[str, Any] = copy_json(given, "scope")
    preview(checked)  # registers any secrets now, before a prompt or an argument can quote them
    return kept | checked
