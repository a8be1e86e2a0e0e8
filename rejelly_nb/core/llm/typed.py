"""A Python type as a model sees it: its JSON schema, and reading the model's JSON as that type."""

from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from enum import Enum
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import CoreSchema, InitErrorDetails, from_json

from rejelly_nb.core.values.json import dumps
from rejelly_nb.core.values.typed_dicts import with_usable_typed_dicts

Schema = dict[str, Any]
_Place = tuple[str | int, ...]
_MEMBERS = "rejelly-members"  # in our own copy of a schema, where in `enums` the members are


def is_numbered(value: object) -> bool:
    """Whether it is an enum's member with a number, as `auto()` gives. Its name is its meaning."""
    return isinstance(value, Enum) and type(value.value) is int


def mentions_numbered_enum(core_schema: Any) -> bool:
    if isinstance(core_schema, dict | list | tuple):
        children = core_schema.values() if isinstance(core_schema, dict) else core_schema
        return any(map(mentions_numbered_enum, children))
    return is_numbered(core_schema)


class _Generator(GenerateJsonSchema):
    """Lists a numbered enum by its names."""

    def __init__(self, titles: bool) -> None:
        super().__init__()
        self.titles = titles
        self.enums: list[dict[str, Enum]] = []

    def field_title_should_be_set(self, schema: Any) -> bool:
        return self.titles and super().field_title_should_be_set(schema)

    def enum_schema(self, schema: Any) -> Schema:
        return self._by_name(super().enum_schema(schema), schema["members"])

    def literal_schema(self, schema: Any) -> Schema:
        return self._by_name(super().literal_schema(schema), schema["expected"])

    def encode_default(self, dft: Any) -> Any:
        if isinstance(dft, list | tuple) and mentions_numbered_enum(dft):
            return list(map(self.encode_default, dft))
        return dft.name if is_numbered(dft) else super().encode_default(dft)

    def _by_name(self, schema: Schema, members: list[Any]) -> Schema:
        if not all(map(is_numbered, members)):
            return schema
        self.enums.append(named := {member.name: member for member in members})
        schema.pop("const", None)
        return {**schema, "enum": list(named), "type": "string", _MEMBERS: len(self.enums) - 1}


class JsonType:
    """A type's `schema`, and a reader of JSON that follows it."""

    def __init__(self, annotation: Any, *, titles: bool = True) -> None:
        self.adapter: TypeAdapter[Any] = TypeAdapter(with_usable_typed_dicts(annotation))
        generator = _Generator(titles)
        self._guide, self._enums = generator.generate(self._core_schema()), generator.enums
        self._always_revise = bool(self._enums)
        self.schema: Schema = _without_members(self._guide)

    def shown_as(self, schema: Schema) -> "JsonType":
        """The same type under another schema, which guides reading but is not enforced."""
        other = copy(self)
        other.schema = other._guide = schema
        other._always_revise = True
        return other

    def _core_schema(self) -> CoreSchema:
        self.adapter.rebuild()  # a model may refer to a class that was defined after it
        return self.adapter.core_schema

    def read(self, text: str | bytes) -> Any:
        """Validate JSON, in which enums have their names and a list may be JSON text itself."""
        if not self._always_revise:
            try:  # `suppress` would add a fifth to the time
                return self.adapter.validator.validate_json(text)
            except ValidationError:
                pass
        try:
            data = from_json(text)
        except ValueError:
            return self.adapter.validate_json(text)  # this words the fault
        faults: list[InitErrorDetails] = []
        revised = self._revise(data, [self._guide], (), faults)
        if faults:
            raise ValidationError.from_exception_data("JSON", faults)
        if self._enums:  # members can't go through JSON, where those of two enums look alike
            return self.adapter.validate_python(revised, strict=False)
        return self.adapter.validate_json(text if revised == data else dumps(revised))

    def _revise(
        self, data: Any, schemas: list[Any], place: _Place, faults: list[InitErrorDetails]
    ) -> Any:
        options = [option for schema in schemas for option in self._options(schema, ())]
        if not options:
            return data
        if isinstance(data, str) and place:
            data = _decoded(data, options)
        if isinstance(data, list):
            return [
                self._revise(item, _item_schemas(options, index), (*place, index), faults)
                for index, item in enumerate(data)
            ]
        if isinstance(data, dict):
            options = [option for option in options if _may_be(option, data)] or options
            keys = [option["propertyNames"] for option in options if "propertyNames" in option]
            return {
                self._revise(key, keys, (*place, key), faults): self._revise(
                    item, _field_schemas(options, key), (*place, key), faults
                )
                for key, item in data.items()
            }
        return self._member(data, options, place, faults)

    def _options(self, schema: Any, followed: tuple[str, ...]) -> Iterator[Schema]:
        """What a value may be, with references followed and unions spread."""
        if not isinstance(schema, dict):
            yield {}
        elif isinstance(reference := schema.get("$ref"), str):
            if reference not in followed:
                target = self._guide.get("$defs", {}).get(reference.rpartition("/")[2])
                yield from self._options(target, (*followed, reference))
        elif union := schema.get("anyOf") or schema.get("oneOf"):
            for option in union:
                yield from self._options(option, followed)
        else:
            yield schema

    def _member(
        self, data: Any, options: list[Schema], place: _Place, faults: list[InitErrorDetails]
    ) -> Any:
        enums = [self._enums[option[_MEMBERS]] for option in options if _MEMBERS in option]
        members = {name: member for named in reversed(enums) for name, member in named.items()}
        if data in members:
            return members[data]
        may_be_other = any(_MEMBERS not in o and o.get("type") != "null" for o in options)
        # A member of an IntEnum equals its number, so that is no guess.
        if members and not may_be_other and data is not None and data not in members.values():
            context = {"expected": " or ".join(map(repr, members))}
            faults.append(InitErrorDetails(type="enum", loc=place, input=data, ctx=context))
        return data


def _without_members(schema: Any) -> Any:
    if isinstance(schema, dict):
        return {key: _without_members(item) for key, item in schema.items() if key != _MEMBERS}
    return list(map(_without_members, schema)) if isinstance(schema, list) else schema


def _decoded(text: str, options: list[Schema]) -> Any:
    """The list or object that a text spells, if one is wanted here and text is not."""
    kinds = [kind for option in options for kind in _kinds(option)]
    wanted = {"[": "array", "{": "object"}.get(text.lstrip()[:1])
    if wanted in kinds and "string" not in kinds:
        with suppress(ValueError):
            return from_json(text, allow_inf_nan=False)
    return text


def _kinds(schema: Schema) -> list[Any]:
    kind = schema.get("type", "string")  # a schema with no type takes text too
    return kind if isinstance(kind, list) else [kind]


def _may_be(schema: Schema, data: dict[str, Any]) -> bool:
    """Whether an object has the fields and the tag of this member of a union."""
    fields = schema.get("properties", {})
    tags = (
        (data[name], field.get("enum") or [field["const"]])
        for name, field in fields.items()
        if name in data and isinstance(field, dict) and ("const" in field or field.get("enum"))
    )
    has_required = all(name in data for name in schema.get("required") or ())
    return has_required and all(tag in allowed for tag, allowed in tags)


def _item_schemas(options: list[Schema], index: int) -> list[Any]:
    arrays = (option for option in options if "array" in _kinds(option))
    return [
        first[index] if index < len(first := array.get("prefixItems", ())) else array.get("items")
        for array in arrays
    ]


def _field_schemas(options: list[Schema], key: str) -> list[Any]:
    objects = (option for option in options if "object" in _kinds(option))
    return [o.get("properties", {}).get(key, o.get("additionalProperties")) for o in objects]
