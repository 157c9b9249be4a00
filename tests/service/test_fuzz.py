"""Schemathesis over the OpenAPI document: no 500, and no reply outside the schema."""

import os

import msgspec
import numpy as np
import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, settings
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_headers_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from gradmill_service import examples
from gradmill_service.openapi import build_document
from gradmill_service.routes import OPERATIONS
from testbed.callbacks import CallbackServer
from testbed.processes import Api

# For a longer run with fresh cases: FUZZ_CASES=2000 pytest tests/service/test_fuzz.py --timeout 0
CASES = int(os.environ.get("FUZZ_CASES", 0))
SMALL_LIMITS = {"max_work": 2**18, "max_samples": 2**12, "max_deadline_s": 5}
CHECKS = [
    status_code_conformance,
    content_type_conformance,
    response_headers_conformance,
    response_schema_conformance,
]
EXAMPLES = {
    o.path: list(examples.EXAMPLES[o.request.__name__].values()) for o in OPERATIONS if o.request
}

# The coverage phase tries every bound of every field, which takes minutes.
config = schemathesis.Config.from_dict({"phases": {"coverage": {"enabled": bool(CASES)}}})
schema = schemathesis.openapi.from_dict(build_document(needs_key=False), config=config)


@schemathesis.serializer("application/msgpack")
def write_msgpack(context, value):
    try:
        return msgspec.msgpack.encode(value, enc_hook=lambda binary: binary.data)
    except (OverflowError, UnicodeError):
        return b"\xc1"


@schemathesis.deserializer("application/msgpack")
def read_msgpack(context, response):
    """Binary data becomes text, which is what JSON Schema calls it."""
    return msgspec.to_builtins(msgspec.msgpack.decode(response.content))


def calling_only(url, part):
    """A copy of a generated body in which every `url` is this test's own server."""
    if isinstance(part, list):
        return [calling_only(url, item) for item in part]
    if isinstance(part, dict):
        return {k: url if k == "url" else calling_only(url, v) for k, v in part.items()}
    return part


def answer(call):
    rewards = {"rewards": np.arange(call.rows) % 3}
    return rewards | {"gradients": call.array("points")} if "points" in call.body else rewards


def tracebacks(*processes):
    return "\n".join(e["exception"] for p in processes for e in p.events() if "exception" in e)


@pytest.fixture(scope="module")
def callback():
    with CallbackServer(answer, record=False) as server:
        yield server


@pytest.fixture(scope="module")
def api(pool):
    with Api(redis_url=pool.redis.url, **SMALL_LIMITS) as started:
        yield started


def check_case(case, api, pool, callback):
    bodies = [case.body]
    fuzzing = case.meta.phase.name == "fuzzing"
    if fuzzing and isinstance(case.body, dict) and (bodies := EXAMPLES.get(case.path)):
        # Random tensors seldom fit each other, so generated fields also go into a working request.
        bodies += [
            bodies[(index + len(case.body)) % len(bodies)] | {name: value}
            for index, (name, value) in enumerate(case.body.items())
        ]
    for body in bodies:
        case.body = calling_only(callback.url, body)
        response = case.call(base_url=api.url)
        assert response.status_code not in (500, 503), (
            f"{case.body}\n{tracebacks(api, *pool.workers)}"
        )
        case.validate_response(response, checks=CHECKS)


def fuzz_test_of(operation):
    @schema.include(method=operation.method, path=operation.path).parametrize()
    @settings(
        max_examples=CASES or 20,
        derandomize=not CASES,
        database=None,
        phases=[Phase.explicit, Phase.generate],
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    def test(case, api, pool, callback):
        check_case(case, api, pool, callback)

    return test


# Schemathesis gives all of a function's tests one id, and xdist would run only one of those.
for each in OPERATIONS:
    globals()[f"test_no_500_and_no_reply_outside_the_schema_for_{each.name}"] = fuzz_test_of(each)
