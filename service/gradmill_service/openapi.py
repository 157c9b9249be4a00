"""The OpenAPI document. The routes read bodies themselves, so FastAPI cannot infer it."""

import json
import re
from collections.abc import Iterable
from functools import cache
from importlib.metadata import version
from typing import Any

from pydantic import BaseModel, Field, create_model
from pydantic.json_schema import JsonSchemaMode, models_json_schema

from gradmill_protocol.requests import Answer
from gradmill_protocol.wire.encoding import JSON, MSGPACK, PROBLEM
from gradmill_protocol.wire.replies import Problem, RewardCall
from gradmill_protocol.wire.schemas import COMPONENT, Schema, hidden
from gradmill_service.access import OPEN_PATHS
from gradmill_service.backend import Operation
from gradmill_service.examples import EXAMPLES
from gradmill_service.routes import OPERATIONS

_DESCRIPTION = """\
Gradients of expected reward with respect to logits, with error bars.

A `gradient` points the way that raises the reward, and has the shape of `logits`. Bodies are JSON
or msgpack, and a reply is written like its request. A tensor is nested lists, or a flat list with
its shape, and in msgpack may be packed. Errors are RFC 9457 problem documents, in JSON, with a
stable `code`.
"""
_ERRORS = {
    400: "The request cannot be read.",
    401: "The API key is missing or wrong.",
    403: "The Host or the callback's address is not allowed, or the store would forget a study.",
    404: "The id or name is unknown, has expired, or belongs to another key.",
    408: "The body stopped arriving.",
    409: "This repeats or contradicts an earlier request, with different content.",
    413: "The body is too large.",
    415: "The body is neither JSON nor msgpack.",
    422: "The request is invalid, or over a limit on work.",
    429: "The server is full. Try again after `Retry-After` seconds.",
    502: "The callback failed, timed out, redirected or answered wrongly.",
    503: "There is no queue or no worker at present.",
    504: "The deadline passed.",
}
_ERRORS_OF_A_BODY = (400, 408, 413, 415, 422, 429)
_HEADERS = {
    "X-Request-ID": "Names this request in the logs. The caller's own is kept, if it sent one.",
    "Server-Timing": "Milliseconds in the `queue`, in `compute`, and awaiting the `callback`.",
    "Retry-After": "Seconds to wait before trying again.",
}
# The headings of /docs, each with the routes whose path begins with one of these words.
_TOPICS = {
    "Gradients": ("estimate", "ask", "tell", "asks"),
    "Rollouts": ("rollouts", "ppo"),
    "Jobs": ("jobs",),
    "Training runs": ("runs",),
    "Studies": ("studies",),
    "Estimators": ("compare", "estimators"),
    "Server": ("health", "metrics", "callback-secret"),
}
_TOPIC_OF = {word: topic for topic, words in _TOPICS.items() for word in words}
_WEBHOOK_TAG = "Callbacks"
_ID: Schema = {"name": "id", "in": "path", "required": True, "schema": {"type": "string"}}
_IN_PATH: tuple[Schema, ...] = (
    _ID,
    _ID | {"name": "name", "description": "Any text of up to 128 characters."},
)
_TENSORS: Schema = {
    "name": "tensors",
    "in": "query",
    "description": "`flat` gives a JSON reply flat tensors, as a flat tensor in the request does.",
    "schema": {"type": "string", "enum": ["nested", "flat"]},
}
# Without a format, generators choose 32 bits, which cuts a seed short and rounds a gradient.
_FORMATS = {"integer": "int64", "number": "double"}


def build_document(*, needs_key: bool) -> Schema:
    paths: dict[str, Schema] = {}
    for operation in OPERATIONS:
        paths.setdefault(operation.path, {})[operation.method.lower()] = _describe(operation)
    models = [model for o in OPERATIONS for model in (o.request, _reply_of(o)) if model]
    return {
        "openapi": "3.1.0",
        "info": {"title": "Gradmill", "version": version("gradmill"), "description": _DESCRIPTION},
        "tags": [{"name": name} for name in (*_TOPICS, _WEBHOOK_TAG)],
        "paths": paths,
        "webhooks": {"reward": {"post": _describe_callback()}},
        "security": [{"apiKey": []}] if needs_key else [{}, {"apiKey": []}],
        "components": {
            "schemas": _build_components([*models, Problem, RewardCall, Answer]),
            "securitySchemes": {"apiKey": {"type": "http", "scheme": "bearer"}},
        },
    }


def _describe(operation: Operation) -> Schema:
    first, *rest = operation.name.split("_")
    topic = _TOPIC_OF[word := operation.path.removeprefix("/v1").split("/")[1]]
    described: Schema = {"operationId": first + "".join(map(str.title, rest)), "tags": [topic]}
    errors = {403, *operation.errors}
    if topic != "Server" and word != "estimators":
        errors.add(503)
    if operation.path in OPEN_PATHS:
        described["security"] = []
    else:
        errors.add(401)
    if parameters := [each for each in _IN_PATH if f"{{{each['name']}}}" in operation.path]:
        errors.add(404)
    if operation.parameters or "{name}" in operation.path:
        errors.add(422)
    parameters += operation.parameters
    if _holds_tensors(operation.reply) and not _holds_tensors(operation.request):
        parameters.append(_TENSORS)
        errors.add(422)
    if parameters:
        described["parameters"] = [p | {"schema": _with_formats(p["schema"])} for p in parameters]
    if operation.request:
        errors.update(_ERRORS_OF_A_BODY)
        content = _in_both_encodings(operation.request)
        content[JSON]["examples"] = {
            re.sub(r"\W+", "_", title.lower()): {"summary": title, "value": body}
            for title, body in EXAMPLES[operation.request.__name__].items()
        }
        described["requestBody"] = {"required": operation.needs_body, "content": content}
    text = {"text/plain": {"schema": {"type": "string"}}}
    success: Schema = {
        "description": "Accepted." if operation.status == 202 else "Done.",
        "headers": _headers("Server-Timing") if operation.request else _headers(),
        "content": _in_both_encodings(operation.reply) if operation.reply else text,
    }
    if operation.status == 204:
        del success["content"]
    replies = {str(operation.status): success}
    if operation.unfinished:
        success["content"] = _one_case_of(operation, operation.reply)
        content = _one_case_of(operation, operation.unfinished)
        replies["202"] = success | {"description": "More is needed.", "content": content}
    failures = {str(status): _describe_error(status) for status in sorted(errors)}
    return described | operation.texts | {"responses": replies | failures}


def _reply_of(operation: Operation) -> type[BaseModel] | None:
    """A generated method has one return type, so a 200 and a 202 share a schema."""
    if operation.reply is None or operation.unfinished is None:
        return operation.reply
    name = operation.name.title().replace("_", "") + "Reply"
    return _either(name, operation.reply, operation.unfinished)


def _one_case_of(operation: Operation, case: type[BaseModel] | None) -> Schema:
    shared = _reply_of(operation)
    assert shared and case
    required = [name for name, field in case.model_fields.items() if field.is_required()]
    schema = _reference(shared.__name__) | {"required": required}
    return {media_type: {"schema": schema} for media_type in (JSON, MSGPACK)}


def _describe_error(status: int) -> Schema:
    return {
        "description": _ERRORS[status],
        "headers": _headers("Retry-After") if status in (429, 503) else _headers(),
        "content": {PROBLEM: {"schema": _reference(Problem.__name__)}},
    }


def _describe_callback() -> Schema:
    return {
        "operationId": "reward",
        "tags": [_WEBHOOK_TAG],
        "summary": "What a worker posts to `reward.url`",
        "description": "A call can be repeated after a fault, under the same `id`.",
        "security": [],
        "requestBody": {"required": True, "content": _in_both_encodings(RewardCall)},
        "responses": {
            "200": {"description": "A reward for each row.", "content": _in_both_encodings(Answer)}
        },
    }


def _headers(*names: str) -> Schema:
    return {
        name: {"description": _HEADERS[name], "schema": {"type": "string"}}
        for name in ("X-Request-ID", *names)
    }


def _in_both_encodings(model: type) -> Schema:
    return {media_type: {"schema": _reference(model.__name__)} for media_type in (JSON, MSGPACK)}


def _reference(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def _build_components(models: Iterable[type[BaseModel]]) -> dict[str, Schema]:
    """The named schemas, in a form that client generators handle well."""
    mode: JsonSchemaMode = "validation"
    _, generated = models_json_schema(
        [(model, mode) for model in dict.fromkeys(models)],
        ref_template=_reference("{model}")["$ref"],
    )
    components: dict[str, Schema] = {}
    for name, schema in generated["$defs"].items():
        components[name] = _tidy(schema, components)
    return dict(sorted(components.items()))


def _either(name: str, *models: type[BaseModel]) -> type[BaseModel]:
    """A model with the fields of all, none of them required."""
    fields: dict[str, Any] = {
        field_name: (field.rebuild_annotation(), Field(None, description=field.description))
        for model in models
        for field_name, field in model.model_fields.items()
    }
    return create_model(name, __doc__="The status says which fields it has.", **fields)


@cache
def _holds_tensors(model: type[BaseModel] | None) -> bool:
    return model is not None and "PackedTensor" in _build_components([model])


def _with_formats(schema: Schema) -> Schema:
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
    tidied = _with_formats(tidied)
    if name := schema.get(COMPONENT):
        components[name] = tidied
        tidied = _reference(name)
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
