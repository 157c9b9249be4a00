"""For each stated limit, a request that grows towards it. `limits.py` sends them."""

import bisect
import json
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from benchmarks.largest_requests import largest
from benchmarks.sending import Request
from gradmill_protocol import validation
from gradmill_protocol.wire.encoding import JSON, MSGPACK, decode, encode
from gradmill_protocol.wire.errors import LimitExceeded
from gradmill_service.errors import MAX_HEADER_BYTES
from gradmill_service.parameters import LONGEST_IDEMPOTENCY_KEY

SMALL = {"logits": [0, 1], "reward": {"table": [1, 2]}}
_READERS = {"/v1/estimate": validation.read_estimate, "/v1/ask": validation.read_ask}


@dataclass
class Trial:
    build: Callable[[int], Request]
    under: int | Callable[[], int]
    """The largest size that is admitted, or a search for it."""
    word: str
    """What the refusal must name."""
    far: int = 16

    def sizes(self):
        under = self.under() if callable(self.under) else self.under
        return under, under * self.far


def _values(shape, dtype=np.float32):
    return np.resize(np.random.default_rng(0).normal(size=9973).astype(dtype), shape)


def _packed(document, path="/v1/estimate", **headers):
    return Request(encode(document, MSGPACK), MSGPACK, path, headers)


def _with_table(shape, dtype=np.float32, **fields):
    values = _values(shape, dtype)
    return _packed({"logits": values, "reward": {"table": values}} | fields)


def _bits(shape, **fields):
    table = {"table": _values((*shape, 2)), "joint": False}
    bits = {"logits": _values(shape), "distribution": "bernoulli", "reward": table}
    return _packed(bits | {"diagnostics": "summary"} | fields)


def _body_of(size, limits):
    if size > limits.max_body_bytes:
        return Request(b"", headers={"Content-Length": str(size)})
    return _with_table(((size - 200) // (8 * 1024), 1024), batched=True, diagnostics="summary")


def _json_of(size, limits):
    # Each number and its comma take about 20 bytes.
    values = _values(min(size, limits.max_json_bytes) // 41, np.float64)
    return Request(encode({"logits": values, "reward": {"table": values}}, JSON).ljust(size), JSON)


def _lists_of(count):
    zeros = b"[" + b"0," * (count // 2 - 8) + b"0]"
    return Request(b'{"logits":%s,"reward":{"table":%s}}' % (zeros, zeros), JSON)


def _nested(depth):
    logits, table = ("[" * depth + row + "]" * depth for row in ("0, 1", "1, 2"))
    return Request(f'{{"logits": {logits}, "reward": {{"table": {table}}}}}'.encode(), JSON)


def _elements(count, limits):
    if count > limits.max_elements:
        return _packed(SMALL | {"logits": np.zeros(count, np.uint8)})
    return _with_table((count // 1024, 1024), np.float16, batched=True, diagnostics="summary")


def _factors(count):
    factors = [{"variables": [i % 64], "table": [0, i]} for i in range(count)]
    document = {"logits": [0] * 64, "distribution": "bernoulli", "reward": {"factors": factors}}
    return Request(json.dumps(document, separators=",:").encode(), JSON)


def _ask(variables, samples):
    fields = {"distribution": "bernoulli", "estimator": "rloo", "samples": samples}
    return _packed({"logits": _values(variables), **fields}, "/v1/ask")


def _study(sizes):
    body = encode({"sizes": sizes}, MSGPACK)
    return Request(body, path=f"/v1/studies/{uuid.uuid4().hex}", method="PUT")


def _study_rows(variables, rows):
    study = _study([2] * variables)
    samples = np.random.default_rng(0).integers(2, size=(rows, variables), dtype=np.uint8)
    request = _packed({"samples": samples, "rewards": _values(rows)}, f"{study.path}/rows")
    return replace(request, before=study)


def _largest_admitted(build, limits, most):
    """For a limit on a figure that the server derives from the request."""

    def refused(size):
        request = build(size)
        try:
            _READERS[request.path](decode(request.body, request.media_type), limits)
        except LimitExceeded:
            return True
        return False

    return bisect.bisect(range(most), False, lo=8, key=refused) - 1


def trials(limits, callback_url):
    def stated(name, build, far=16):
        return name, Trial(build, getattr(limits, name), name.upper(), far)

    def derived(name, build, most, far=16):
        search = partial(_largest_admitted, build, limits, most)
        return name, Trial(build, search, name.upper(), far)

    def calling(**options):
        return _packed({"logits": [0, 1], "reward": {"url": callback_url, **options}, "samples": 4})

    def distinct(samples):
        categories = 4 * limits.max_distinct_samples + 1024
        return _with_table(categories, estimator="unordered_set", samples=samples)

    def comparing(**fields):
        return _packed(SMALL | {"estimators": ["rloo"], "samples": 4} | fields, "/v1/compare")

    def every_neighbour(bits):
        return _bits((bits,), estimator="ram", samples=2 * bits + 1)

    def widest_rows(elements):
        variables = 2 * limits.max_study_elements // limits.max_study_rows
        return _study_rows(variables, elements // variables)

    def many_bits(size):
        bits = {"logits": _values(size, np.float16), "distribution": "bernoulli", "samples": 3}
        return bits | {"reward": {"url": callback_url}}

    def many_terms(count):
        ask = {"logits": [0, 1], "samples": 2, "reward": {"terms": count}}
        return _packed(ask, "/v1/ask")

    def much_work(samples):
        return _bits((64, 256), batched=True, estimator="rloo", samples=samples, deadline_s=600)

    return dict(
        [
            stated("max_body_bytes", partial(_body_of, limits=limits)),
            stated("max_json_bytes", partial(_json_of, limits=limits), far=4),
            stated("max_list_values", _lists_of, far=3),
            stated("max_depth", _nested, far=4),
            stated("max_elements", partial(_elements, limits=limits), far=4),
            stated("max_problems", lambda n: _with_table((n, 2), batched=True)),
            stated("max_factors", _factors, far=8),
            stated("max_terms", many_terms),
            stated("max_samples", lambda n: _with_table(10, estimator="rloo", samples=n)),
            stated("max_distinct_samples", distinct, far=3),
            derived("max_replicate_elements", every_neighbour, 2**15),
            derived("max_work", much_work, limits.max_samples, far=8),
            stated("max_ask_rows", partial(_ask, 1), far=8),
            derived("max_ask_elements", partial(_ask, 256), limits.max_ask_rows, far=8),
            stated("max_context_bytes", lambda n: calling(context="x" * (n - 2))),
            stated("max_study_variables", lambda n: _study([2] * n)),
            stated("max_study_values", lambda n: _study([n // 2, n - n // 2])),
            stated("max_study_rows", partial(_study_rows, 1)),
            stated("max_study_elements", widest_rows, far=2),
            stated("max_deadline_s", lambda n: _packed(SMALL | {"deadline_s": n})),
        ]
    ) | {
        "max_request_memory_bytes": Trial(
            lambda n: _packed(many_bits(n)),
            lambda: largest("/v1/estimate", many_bits, limits)[0],
            "MAX_REQUEST_MEMORY_BYTES",
            far=2,
        ),
        "repeats": Trial(lambda n: comparing(repeats=n), 10_000, "repeats"),
        "estimators": Trial(
            lambda n: comparing(estimators=["rloo"] * n, repeats=2), 64, "estimators"
        ),
        "concurrency": Trial(lambda n: calling(concurrency=n), 256, "concurrency"),
        "callback headers": Trial(
            lambda n: calling(headers={f"x-{i}": "x" for i in range(n)}), 64, "headers", far=4
        ),
        "header bytes": Trial(
            lambda n: _packed(SMALL, Padding="x" * n), MAX_HEADER_BYTES - 256, "headers", far=3
        ),
        "idempotency key": Trial(
            lambda n: _packed(SMALL, "/v1/jobs", **{"Idempotency-Key": "k" * n}),
            LONGEST_IDEMPOTENCY_KEY,
            "Idempotency-Key",
        ),
    }


def admitted_by_default(callback_url):
    """The sizes that the default limits promise. Each gives a request, and a check of its reply."""
    return {
        "2^25 logits": partial(_checked, (2**15, 2**10)),
        "2^25 logits, rloo": partial(_checked, (2**15, 2**10), estimator="rloo"),
        "2^25 categories": partial(_checked, (1, 2**25)),
        "auto on 256 x 150,000": lambda: (
            _packed(
                {"logits": _values((256, 150_000)), "batched": True}
                | {"reward": {"url": callback_url}}
            ),
            None,
        ),
        "a million categories": partial(_checked, (1, 10**6)),
        "a million samples of 400,000": partial(
            _checked, (1, 400_000), estimator="rloo", samples=10**6
        ),
    }


def _checked(shape, **fields):
    def check(reply):
        gradient = np.frombuffer(reply["gradient"]["data"], np.float32).reshape(shape)[:256]
        values = _values(gradient.shape).astype(np.float64)
        chances = np.exp(values) / np.exp(values).sum(-1, keepdims=True)
        exact = chances * (values - (chances * values).sum(-1, keepdims=True))
        error = np.square(gradient - exact).sum()
        if "estimator" not in fields:
            return error < 1e-10 * np.square(exact).sum()
        # Summed over so many entries, the squared error is close to the reported variance.
        variance = reply["diagnostics"]["variance"]
        return 0.8 < error / np.frombuffer(variance["data"], variance["dtype"])[:256].sum() < 1.25

    return _with_table(shape, batched=True, seed=1, **fields), check
