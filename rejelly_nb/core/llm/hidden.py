"""The fields that a class keeps out of its printout with `repr=False`, such as a password."""

import dataclasses
from typing import Any

from pydantic import BaseModel

from rejelly_nb.core.values.convert import is_dataclass_object


def hidden_fields(value: Any) -> dict[Any, Any]:
    """These fields at any depth, in the form of pydantic's `exclude`."""
    if isinstance(value, BaseModel):
        hidden = [name for name, field in type(value).model_fields.items() if not field.repr]
        parts: Any = iter(value)
    elif is_dataclass_object(value):
        fields = dataclasses.fields(value)
        hidden = [field.name for field in fields if not field.repr]
        parts = ((field.name, getattr(value, field.name, None)) for field in fields if field.repr)
    elif isinstance(value, dict | list | tuple):
        hidden, parts = [], value.items() if isinstance(value, dict) else enumerate(value)
    else:
        return {}
    inner = {key: found for key, part in parts if (found := hidden_fields(part))}
    return inner | dict.fromkeys(hidden, True)
