"""JSON schemas of the values that pydantic does not read: tensors, and names with options.

Each has several forms, of which a typed language needs one. That one has a name, and becomes a
plain class in a generated client. The others are there for validators: see `hidden`.
"""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, WithJsonSchema

from gradmill_protocol.wire.tensors import PACKED_DTYPES

Schema = dict[str, Any]

# A schema with this key moves to the components of the OpenAPI document, under the key's value.
COMPONENT = "x-component"

_SHAPE = {"type": "array", "items": {"type": "integer", "minimum": 0}}
_NUMBER = {"type": "number"}
_NULL = {"type": "null"}
_LISTS = {"type": "array", "items": {}}
_TEXTS = {"type": "array", "items": {"type": "string"}}


def _object(name: str, description: str, properties: Schema, required: list[str]) -> Schema:
    return {
        COMPONENT: name,
        "type": "object",
        "description": description,
        "properties": properties,
        "required": required,
        "additionalProperties": False,
    }


def _flat(name: str, entry_type: str | list[str]) -> Schema:
    properties = {"shape": _SHAPE, "data": {"type": "array", "items": {"type": entry_type}}}
    return _object(name, "A shape, and the entries in row-major order.", properties, [*properties])


def hidden(*forms: Schema) -> Schema:
    """To a validator this is `anyOf`. OpenAPI Generator does not look inside `if`, which is the
    purpose: from a union that holds a list, it writes Java that does not compile and TypeScript
    that drops the list."""
    return {"if": {"anyOf": list(forms)}, "else": {"not": {}}}


def _typed_as(typed: Schema, *others: Schema) -> WithJsonSchema:
    return WithJsonSchema({"anyOf": [typed, hidden(*others)]})


def _untyped(*forms: Schema) -> WithJsonSchema:
    """For when no one form will do. A generated client holds it as a value of any type."""
    return WithJsonSchema(hidden(*forms))


def one_or_list(entry: Schema) -> WithJsonSchema:
    return _untyped(entry, {"type": "array", "items": entry})


_FLAT = _flat("FlatTensor", "number")
_FLAT_WITH_NULLS = _flat("FlatTensorWithNulls", ["number", "null"])
_FLAT_MASK = _flat("FlatMask", "boolean")
_PACKED = _object(
    "PackedTensor",
    "In msgpack only: `data` is binary, little-endian and row-major.",
    {
        "dtype": {"type": "string", "enum": list(PACKED_DTYPES)},
        "shape": _SHAPE,
        "data": {"type": "string", "format": "binary"},
    },
    ["dtype", "shape", "data"],
)

TENSOR = _typed_as(_FLAT, _LISTS, _PACKED, _NUMBER)
TENSOR_WITH_NULLS = _typed_as(_FLAT_WITH_NULLS, _LISTS, _PACKED, _NUMBER)
# Tensors pass through pydantic untouched; `tensors.read_tensor` reads them in one step.
WireTensor = Annotated[Any, TENSOR]
WireWithNulls = Annotated[Any, TENSOR_WITH_NULLS]
# Typed as plain numbers, since a caller needs no null to fill the padding.
WirePadded = Annotated[Any, _typed_as(_FLAT, _FLAT_WITH_NULLS, _LISTS, _PACKED, _NUMBER)]
WireMask = Annotated[Any, _typed_as(_FLAT_MASK, _FLAT_WITH_NULLS, _LISTS, _PACKED)]
WireLabels = Annotated[Any, _typed_as(_TEXTS, _LISTS, _FLAT, _PACKED)]
# These have names so that the TypeScript client can map them to numbers.
_PER_PROBLEM = hidden(_NUMBER, _FLAT_WITH_NULLS, _LISTS, _PACKED, _NULL)
PER_PROBLEM = WithJsonSchema({COMPONENT: "PerProblem"} | _PER_PROBLEM)
PER_PROBLEM_OR_NULL = WithJsonSchema({COMPONENT: "PerProblemOrNull"} | _PER_PROBLEM)
_SCOPE = {"type": ["array", "null"], "items": {"type": "integer", "minimum": 0}}
SCOPES = WithJsonSchema({"type": "array", "items": _SCOPE})
ON_MISSING = _untyped({"type": "string", "enum": ["refuse", "drop"]}, _NUMBER)
_SETTING = hidden(_NUMBER, {"type": "string"}, {"type": "boolean"})
WireSetting = Annotated[Any, WithJsonSchema(_SETTING)]
SETTINGS_OF_ROWS = WithJsonSchema(
    {"type": "array", "items": {"type": "object", "additionalProperties": _SETTING}}
)


def component(model: type[BaseModel], name: str, *others: Schema) -> WithJsonSchema:
    """A model's schema under that name, and any other forms that may stand for the model."""
    schema = {COMPONENT: name} | model.model_json_schema()
    return _typed_as(schema, *others) if others else WithJsonSchema(schema)


def named_schema(models: Mapping[str, type[BaseModel]], name: str) -> WithJsonSchema:
    """The schema of what `parse_named` reads. All the names share one object of options."""
    # Unnamed, since in Go the constants of two named enums would collide.
    names = {"type": "string", "enum": list(models)}
    options: dict[str, Schema] = {}
    owners: dict[str, list[str]] = {}
    for owner, model in models.items():
        for option, schema in model.model_json_schema()["properties"].items():
            owners.setdefault(option, []).append(owner)
            options[option] = _loosest(options.get(option, schema), schema)
    for option, schema in options.items():
        description = f"For {', '.join(owners[option])}. {schema.get('description', '')}"
        options[option] = schema | {"description": description.strip()}
    described = "A name, and the options that it takes. The name alone may be sent in its place."
    return _typed_as(_object(name, described, {"name": names, **options}, ["name"]), names)


def _loosest(first: Schema, second: Schema) -> Schema:
    """A schema for an option that two names take. Where they differ, it is a number in both."""
    common = {key: value for key, value in first.items() if second.get(key) == value}
    return common if first.get("type") == second.get("type") else common | _NUMBER
