"""The named schemas of the OpenAPI document, in a form that client generators handle well."""

import json
from collections.abc import Iterable
from functools import cache
from typing import Any

from pydantic import BaseModel, Field, create_model
from pydantic.json_schema import JsonSchemaMode, models_json_schema

from gradmill_protocol.wire.schemas import COMPONENT, Schema, hidden

# Without a format, generators choose 32 bits, which cuts a seed short and rounds a gradient.
_FORMATS = {"integer": "int64", "number": "double"}


def reference(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def build_components(models: Iterable[type[BaseModel]]) -> dict[str, Schema]:
    mode: JsonSchemaMode = "validation"
    _, generated = models_json_schema(
        [(model, mode) for model in dict.fromkeys(models)],
        ref_template=reference("{model}")["$ref"],
    )
    components: dict[str, Schema] = {}
    for name, schema in generated["$defs"].items():
        components[name] = _tidy(schema, components)
    return dict(sorted(components.items()))


def either(name: str, *models: type[BaseModel]) -> type[BaseModel]:
    """A model with the fields of all, none of them required."""
    fields: dict[str, Any] = {
        field_name: (field.rebuild_annotation(), Field(None, description=field.description))
        for model in models
        for field_name, field in model.model_fields.items()
    }
    return create_model(name, __doc__="The status says which fields it has.", **fields)


@cache
def holds_tensors(model: type[BaseModel] | None) -> bool:
    return model is not None and "PackedTensor" in build_components([model])


def with_formats(schema: Schema) -> Schema:
    types = schema.get("type", ())
    formats = [name for kind, name in _FORMATS.items() if kind in types]
    return {"format": formats[0], **schema} if formats else schema


def _tidy(schema: Schema, components: dict[str, Schema]) -> Schema:
    """Also moves each schema that has a name into `components`."""
    tidied = {k: v for k, v in schema.items() if k not in ("title", "default", COMPONENT)}
    if "properties" in schema:
        required = schema.get("required", ())
        tidied["properties"] = {
            name: _tidy(field if name in required else _may_be_left_out(field), components)
            for name, field in schema["properties"].items()
        }
    if "anyOf" in schema:
        # A union inside a union would become a class of its own.
        options = [inner for option in schema["anyOf"] for inner in option.get("anyOf", [option])]
        tidied["anyOf"] = [_tidy(option, components) for option in options]
        if all("if" in option or option.get("type") == "null" for option in options):
            # Generators cannot name a union in which they see no type.
            tidied |= hidden(*tidied.pop("anyOf"))
    for key in schema.keys() & {"items", "if"}:
        tidied[key] = _tidy(schema[key], components)
    tidied = with_formats(tidied)
    if name := schema.get(COMPONENT):
        components[name] = tidied
        tidied = reference(name)
    # Client generators take a field with a `default` to be always present, and so demand it.
    if schema.get("default") is not None:
        default = f"Default: `{json.dumps(schema['default'])}`."
        tidied["description"] = f"{tidied.get('description', '')} {default}".strip()
    return tidied


def _may_be_left_out(field: Schema) -> Schema:
    """A Java client sends an empty list or map in place of an unset one, unless it may be null."""
    if field.get("type") not in ("array", "object"):
        return field
    about = {key: field[key] for key in ("description", "default") if key in field}
    return about | {"anyOf": [{k: field[k] for k in field if k not in about}, {"type": "null"}]}
