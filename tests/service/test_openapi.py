"""The OpenAPI document tells the truth."""

import re

import jsonschema_rs
import pytest
import schemathesis

from gradmill_service import examples
from gradmill_service.openapi import build_document
from testbed.callbacks import CallbackServer, rewards_from
from tests.service.wire import post, reply

DOCUMENT = build_document(needs_key=False)
BODIES = {
    path: methods["post"]["requestBody"]["content"]["application/json"]
    for path, methods in DOCUMENT["paths"].items()
    if "requestBody" in methods.get("post", ())
}
EXAMPLES = [(path, name) for path, body in BODIES.items() for name in body["examples"]]


def check(schema, value):
    jsonschema_rs.validate(schema | {"components": DOCUMENT["components"]}, value)


def test_the_served_document_is_valid_openapi(embedded):
    assert embedded.http.get("/openapi.json").json() == DOCUMENT
    schemathesis.openapi.from_dict(DOCUMENT).validate()


def test_components_have_plain_names_and_all_are_used():
    names = DOCUMENT["components"]["schemas"].keys()
    assert all(re.fullmatch("[A-Z][A-Za-z]+", name) for name in names)
    assert set(re.findall(r"#/components/schemas/(\w+)", str(DOCUMENT))) == names


def test_a_generator_sees_one_type_for_each_value_and_64_bits_in_each_number():
    def check_part(part):
        assert "oneOf" not in part
        seen = [o for o in part.get("anyOf", [part]) if "if" not in o and o.get("type") != "null"]
        assert len(seen) == 1 or "if" in part or part == {"type": "null"}, part
        if part.get("type") in ("integer", "number"):
            assert part["format"] == {"integer": "int64", "number": "double"}[part["type"]]
        for inner in (*part.get("properties", {}).values(), *part.get("anyOf", ())):
            check_part(inner)
        if "items" in part:
            check_part(part["items"])

    for schema in DOCUMENT["components"]["schemas"].values():
        check_part(schema)
    tags = {o["tags"][0] for methods in DOCUMENT["paths"].values() for o in methods.values()}
    assert DOCUMENT["webhooks"]["reward"]["post"]["tags"][0] not in tags


@pytest.mark.parametrize(("path", "name"), EXAMPLES)
def test_each_example_fits_its_schema_and_runs(embedded, path, name):
    example = BODIES[path]["examples"][name]["value"]
    check(BODIES[path]["schema"], example)
    if path == "/v1/tell":
        ask = BODIES["/v1/ask"]["examples"]["four_rows"]["value"]
        example = example | {"id": reply(post(embedded, "/v1/ask", ask))["id"]}
    url = path.format(name="example")
    if url != path:
        (definition,) = examples.EXAMPLES["StudyRequest"].values()
        reply(embedded.http.put("/v1/studies/example", json=definition))
    status, success = next(iter(DOCUMENT["paths"][path]["post"]["responses"].items()))
    answer = reply(post(embedded, url, example), int(status))
    check(success["content"]["application/json"]["schema"], answer)


def test_a_callback_receives_what_the_document_says(embedded):
    with CallbackServer(rewards_from(lambda samples: samples)) as callback:
        reply(post(embedded, "/v1/estimate", {"logits": [0, 0], "reward": {"url": callback.url}}))
    described = DOCUMENT["webhooks"]["reward"]["post"]["requestBody"]["content"]
    check(described["application/json"]["schema"], callback.calls[0].body)
    with pytest.raises(jsonschema_rs.ValidationError):
        check(described["application/json"]["schema"], callback.calls[0].body | {"weights": "all"})


@pytest.mark.parametrize(
    ("model", "fields"),
    [
        ("PpoRequest", {"advantages": [1], "clip_high": 0.28, "distribution": "beta"}),
        ("PpoRequest", {"advantages": [1], "distribution": {"name": "tanh_normal"}}),
        ("RolloutsRequest", {"rewards": [1], "baseline": {"name": "best_of_k", "k": 4}}),
        ("RolloutsRequest", {"rewards": [1], "baseline": {"name": "vtrace", "values": [0]}}),
    ],
)
def test_the_schemas_know_the_options_of_rollouts_and_ppo(model, fields):
    schema, body = {"$ref": f"#/components/schemas/{model}"}, {"logits": [[0, 0]], "actions": [0.5]}
    check(schema, body | fields)
    with pytest.raises(jsonschema_rs.ValidationError):
        check(schema, body | fields | {"distribution": "tanh"})


def test_the_docs_page_lists_each_route_under_its_topic():
    topics = {
        path: o["tags"] for path, methods in DOCUMENT["paths"].items() for o in methods.values()
    }
    assert topics["/v1/ppo"] == topics["/v1/rollouts"] != topics["/v1/ask"] == topics["/v1/tell"]
    assert topics["/v1/studies/{name}/rows"] == ["Studies"]
    used = {topic for (topic,) in topics.values()}
    assert used | {"Callbacks"} == {tag["name"] for tag in DOCUMENT["tags"]}
