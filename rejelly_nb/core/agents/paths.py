"""Making a `Path` of a file's name, for a parameter that declares one.

Otherwise the model would get the name in place of the file, and make its answer up.
"""

import re
from inspect import Signature
from os.path import expanduser
from pathlib import Path
from typing import Any

_DECLARED = (Path, Path | None, list[Path], list[Path] | None)
_QUOTED = re.compile(r"(list\[)?(pathlib\.)?Path\]?( \| None)?")


def path_parameters(signature: Signature) -> list[str]:
    return [name for name, each in signature.parameters.items() if _is_path(each.annotation)]


def _is_path(annotation: Any) -> bool:
    if isinstance(annotation, str):
        return bool(_QUOTED.fullmatch(annotation))
    return annotation in _DECLARED


def with_paths(arguments: dict[str, Any], names: list[str]) -> dict[str, Any]:
    return {name: _as_path(value) if name in names else value for name, value in arguments.items()}


def _as_path(value: Any) -> Any:
    if isinstance(value, str) and value:
        return Path(expanduser(value))
    if type(value) in (list, tuple) and any(isinstance(item, str) for item in value):
        return type(value)(map(_as_path, value))
    return value
