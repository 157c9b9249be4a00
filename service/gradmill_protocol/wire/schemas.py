"""JSON schemas of the values that pydantic does not read: tensors, and names with options.

Each has a name of its own, so that it becomes one type in a generated client.
"""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, WithJsonSchema

from gradmill_protocol.wire.tensors import PACKED_DTYPES

Schema = dict[str, Any]

# A schema with this key moves to the components of the OpenAPI document, under the key's value.
COMPONENT = "x-component"

_SHAPE = {"type": "array", "items": {"type": "integer", "minimum": 0}}
_NUMBER = {"type": "number"}
_LISTS = {"type": "array", "items": {}, "description": "Nested lists of equal length."}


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


def _union(name: str, *forms: Schema) -> WithJsonSchema:
    return WithJsonSchema({COMPONENT: name, "anyOf": list(forms)})


def _list_of(entry_type: str) -> Schema:
    return {"type": "array", "items": {"type": entry_type}}


_FLAT = _flat("FlatTensor", "number")
_FLAT_WITH_NULLS = _flat("FlatTensorWithNulls", ["number", "null"])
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

TENSOR = _union("Tensor", _FLAT, _LISTS, _PACKED, _NUMBER)
TENSOR_WITH_NULLS = _union("TensorWithNulls", _FLAT, _FLAT_WITH_NULLS, _LISTS, _PACKED, _NUMBER)
MASK = _union("Mask", _flat("FlatMask", "boolean"), _FLAT, _LISTS, _PACKED)
LABELS = _union("Labels", _list_of("string"), _list_of("integer"), _FLAT, _PACKED)
# It lacks the plain flat form, into which Go would read an undefined figure as 0.
FIGURES = _union("Figures", _FLAT_WITH_NULLS, _LISTS, _PACKED, _NUMBER, {"type": "null"})


def named_schema(models: Mapping[str, type[BaseModel]], name: str) -> WithJsonSchema:
    """The schema of what `parse_named` reads. All the names share one object of options."""
    names = {COMPONENT: f"{name}Name", "type": "string", "enum": list(models)}
    options: dict[str, Schema] = {}
    owners: dict[str, list[str]] = {}
    for owner, model in models.items():
        for option, schema in model.model_json_schema()["properties"].items():
            owners.setdefault(option, []).append(owner)
            options[option] = _loosest(options.get(option, schema), schema)
    for option, schema in options.items():
        description = f"For {', '.join(owners[option])}. {schema.get('description', '')}"
        options[option] = schema | {"description": description.strip()}
    described = "A name, and the options that it takes."
    with_options = _object(f"{name}Options", described, {"name": names, **options}, ["name"])
    return _union(name, names, with_options)


def _loosest(first: Schema, second: Schema) -> Schema:
    """A schema for an option that two names take. Where they differ, it is a number in both."""
    common = {key: value for key, value in first.items() if second.get(key) == value}
    return common if first.get("type") == second.get("type") else common | _NUMBER
