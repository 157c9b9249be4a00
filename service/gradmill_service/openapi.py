"""The OpenAPI document. The routes read bodies themselves, so FastAPI cannot infer it."""

import json
import re
from importlib.metadata import version
from typing import Any

from pydantic.json_schema import JsonSchemaMode, models_json_schema

from gradmill_protocol.catalog.estimators import ESTIMATOR_OPTIONS
from gradmill_protocol.catalog.options import BASELINE_OPTIONS, DISTRIBUTION_OPTIONS
from gradmill_protocol.requests.estimates import Answer
from gradmill_protocol.wire.encoding import JSON, MSGPACK, PROBLEM
from gradmill_protocol.wire.fields import named_schema, tensor_schema
from gradmill_protocol.wire.replies import Problem, RewardCall
from gradmill_service.access import OPEN_PATHS
from gradmill_service.operations import OPERATIONS, Operation

Schema = dict[str, Any]

_DESCRIPTION = """\
Gradients of expected reward with respect to logits, with error bars.

A `gradient` points the way that raises the reward, and has the shape of `logits`. Bodies are JSON
or msgpack, and a reply is written like its request. A tensor is nested lists, and in msgpack may be
packed. Errors are RFC 9457 problem documents, in JSON, with a stable `code`.
"""
_ERRORS = {
    400: "The request cannot be read.",
    401: "The API key is missing or wrong.",
    403: "The Host, or the callback's address, is not allowed.",
    404: "The id is unknown, has expired, or belongs to another key.",
    405: "The path does not take this method.",
    408: "The body stopped arriving.",
    409: "This repeats an earlier request, with different content.",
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


def build_document(*, needs_key: bool) -> Schema:
    paths: dict[str, Schema] = {}
    for operation in OPERATIONS:
        paths.setdefault(operation.path, {})[operation.method.lower()] = _describe(operation)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Gradmill", "version": version("gradmill"), "description": _DESCRIPTION},
        "paths": paths,
        "webhooks": {"reward": {"post": _describe_callback()}},
        "security": [{"apiKey": []}] if needs_key else [{}, {"apiKey": []}],
        "components": {
            "schemas": _components(),
            "securitySchemes": {"apiKey": {"type": "http", "scheme": "bearer"}},
        },
    }


def _describe(operation: Operation) -> Schema:
    first, *rest = operation.name.split("_")
    described: Schema = {
        "operationId": first + "".join(map(str.title, rest)),
        "summary": operation.summary,
        "description": operation.description,
    }
    errors = {403, *operation.errors}
    if operation.path in OPEN_PATHS:
        described["security"] = []
    else:
        errors.add(401)
    if operation.parameters:
        described["parameters"] = list(operation.parameters)
    if operation.request:
        errors.update(_ERRORS_OF_A_BODY)
        content = _in_both_encodings(operation.request)
        content[JSON]["examples"] = {
            re.sub(r"\W+", "_", title.lower()): {"summary": title, "value": body}
            for title, body in operation.examples.items()
        }
        described["requestBody"] = {"required": True, "content": content}
    text = {"text/plain": {"schema": {"type": "string"}}}
    success = {
        "description": "Accepted." if operation.status == 202 else "Done.",
        "headers": _headers("Server-Timing") if operation.request else _headers(),
        "content": _in_both_encodings(operation.reply) if operation.reply else text,
    }
    failures = {str(status): _describe_error(status) for status in sorted(errors)}
    return {**described, "responses": {str(operation.status): success, **failures}}


def _describe_error(status: int) -> Schema:
    return {
        "description": _ERRORS[status],
        "headers": _headers("Retry-After") if status in (429, 503) else _headers(),
        "content": {PROBLEM: {"schema": _reference(Problem.__name__)}},
    }


def _describe_callback() -> Schema:
    return {
        "operationId": "reward",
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


def _components() -> dict[str, Schema]:
    used = [model for o in OPERATIONS for model in (o.request, o.reply) if model]
    used += [Problem, RewardCall, Answer]
    mode: JsonSchemaMode = "validation"
    _, generated = models_json_schema(
        [(model, mode) for model in dict.fromkeys(used)],
        ref_template=_reference("{model}")["$ref"],
    )
    shared = _shared_parts()
    components = {name: _tidy(schema, shared) for name, schema in generated["$defs"].items()}
    for name, part in shared.items():
        components[name] = _tidy(part, {n: other for n, other in shared.items() if n != name})
    return dict(sorted(components.items()))


def _shared_parts() -> dict[str, Schema]:
    """Schemas that pydantic writes out at every use. Named, they become one type in a client."""
    choices = {
        "Estimator": ESTIMATOR_OPTIONS,
        "Distribution": DISTRIBUTION_OPTIONS,
        "Baseline": BASELINE_OPTIONS,
    }
    return {
        "PackedTensor": tensor_schema()["anyOf"][1],
        "Tensor": tensor_schema("number"),
        "TensorWithNulls": tensor_schema("number", "null"),
        "Mask": tensor_schema("boolean", "integer", "null"),
        "Labels": tensor_schema("string", "integer"),
        **{name: named_schema(models).json_schema or {} for name, models in choices.items()},
    }


def _tidy(schema: Schema, shared: dict[str, Schema]) -> Schema:
    for name, part in shared.items():
        if part.items() <= schema.items():
            schema = _reference(name) | {k: v for k, v in schema.items() if k not in part}
    tidied = {k: v for k, v in schema.items() if k not in ("title", "default")}
    # Client generators take a field with a `default` to be always present, and so demand it.
    if schema.get("default") is not None:
        default = f"Default: `{json.dumps(schema['default'])}`."
        tidied["description"] = f"{schema.get('description', '')} {default}".strip()
    if "properties" in schema:
        tidied["properties"] = {k: _tidy(v, shared) for k, v in schema["properties"].items()}
    if "anyOf" in schema:
        tidied["anyOf"] = [_tidy(option, shared) for option in schema["anyOf"]]
    if "items" in schema:
        tidied["items"] = _tidy(schema["items"], shared)
    return tidied
