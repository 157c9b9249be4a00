"""The named schemas of the OpenAPI document, in a form that client generators handle well."""

import json
from collections.abc import Iterable

from pydantic import BaseModel
from pydantic.json_schema import JsonSchemaMode, models_json_schema

from gradmill_protocol.wire.schemas import COMPONENT, Schema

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
        tidied["properties"] = {k: _tidy(v, components) for k, v in schema["properties"].items()}
    if "anyOf" in schema:
        tidied["anyOf"] = [_tidy(option, components) for option in schema["anyOf"]]
    if "items" in schema:
        tidied["items"] = _tidy(schema["items"], components)
    tidied = with_formats(tidied)
    if name := schema.get(COMPONENT):
        # A union's description is that of the field that holds it.
        of_field = "anyOf" in tidied and "description" in tidied
        described = {"description": tidied.pop("description")} if of_field else {}
        components[name] = tidied
        tidied = reference(name) | described
    # Client generators take a field with a `default` to be always present, and so demand it.
    if schema.get("default") is not None:
        default = f"Default: `{json.dumps(schema['default'])}`."
        tidied["description"] = f"{tidied.get('description', '')} {default}".strip()
    return tidied
