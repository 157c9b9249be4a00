"""The admitted requests that take the most memory, in many shapes. `memory.py` sends them.

Memory grows with the logits and with one replicate, and hardly with `samples`. So each request has
just enough samples for several chunks, and as many logits as the limits admit.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from gradmill_protocol import validation
from gradmill_protocol.catalog.estimators import CATALOG
from gradmill_protocol.catalog.prices import price_of
from gradmill_protocol.wire.encoding import MSGPACK, decode, encode
from gradmill_protocol.wire.errors import InvalidRequest

_MOST_SECONDS = 30
_READERS = {
    "/v1/estimate": validation.read_estimate,
    "/v1/jobs": validation.read_estimate,
    "/v1/ask": validation.read_ask,
    "/v1/compare": validation.read_compare,
    "/v1/rollouts": validation.read_rollouts,
    "/v1/ppo": validation.read_ppo,
}


@dataclass(frozen=True)
class Shape:
    distribution: str
    logits: Callable[[int], tuple[int, ...]]
    """Their shape, at a given size."""
    fields: Callable[[int], dict] = lambda size: {}
    callback: dict | None = None
    """Its options. Without one, the reward is a table."""
    only: tuple[str, ...] = ()
    """Estimators, where the others would add nothing."""
    path: str = "/v1/estimate"
    options: dict = field(default_factory=dict)


def _flat(size):
    return (size,)


def _in_rows_of(width):
    return lambda size: (size // width, width)


def _in_rows(count):
    return lambda size: (count, size // count)


def _with(**fields):
    return lambda size: fields


def _mixed(size):
    parts = [{"name": "bernoulli", "count": size // 2}, {"name": "normal", "count": size // 4}]
    return {"distribution": {"name": "mixed", "parts": parts}}


_PLAIN, _SEARCHING = ("auto", "rloo"), ("auto", "sum_and_sample", "unordered_set")
_PACKED, _DISTINCT = {"format": "msgpack"}, {"deterministic": True}
_ANY = (*_PLAIN, "reinforce", "vimco")
SHAPES = {
    "one variable": Shape("categorical", _flat),
    "many variables": Shape("categorical", _in_rows_of(4)),
    "bits": Shape("bernoulli", _flat),
    "reals": Shape("normal", _in_rows_of(2), callback=_PACKED),
    "gamma": Shape("gamma", _in_rows_of(2), callback=_PACKED, only=("rloo", "pathwise")),
    "counts": Shape("poisson", _flat, callback=_PACKED),
    "a ranking": Shape("ranking", _flat, callback={}, only=_ANY, options={"k": 4}),
    "a subset": Shape("subset", _flat, callback=_DISTINCT, only=_PLAIN, options={"k": 4}),
    "mixed": Shape("mixed", _flat, _mixed, _PACKED, _PLAIN),
    "one variable, many samples": Shape(
        "categorical", _flat, lambda size: {"samples": size}, only=("rloo", "reinforce", "vimco")
    ),
    "one variable, distinct rows": Shape(
        "categorical", _flat, _with(samples=64), _DISTINCT, _SEARCHING
    ),
    "wide variables": Shape("categorical", _in_rows(16), _with(samples=64), _DISTINCT, _SEARCHING),
    "bits, in JSON calls": Shape("bernoulli", _flat, callback={}, only=(*_PLAIN, "st_gumbel")),
    "bits, in many calls": Shape(
        "bernoulli", _flat, _with(samples=32), {"concurrency": 32, "max_rows": 1}, _PLAIN
    ),
    "a batch": Shape("categorical", _in_rows(256), _with(batched=True), only=_PLAIN),
    "a batch, as a job": Shape(
        "categorical", _in_rows(256), _with(batched=True), {}, _PLAIN, "/v1/jobs"
    ),
    "an ask": Shape("categorical", _in_rows(16), _with(samples=64), {}, _PLAIN, "/v1/ask"),
    "dropped rows": Shape(
        "categorical", _in_rows_of(64), callback={"on_missing": "drop"}, only=_PLAIN
    ),
    "minibatches": Shape(
        "categorical", _in_rows_of(64), callback={"per_example": True}, only=_PLAIN
    ),
    "rounds": Shape(
        "categorical",
        _in_rows(4),
        _with(batched=True, precision=0.01, samples=64),
        _DISTINCT,
        _PLAIN,
    ),
    "a comparison": Shape(
        "categorical",
        _in_rows_of(4),
        _with(estimators=["rloo", "reinforce"], repeats=2, samples=4),
        only=("rloo",),
        path="/v1/compare",
    ),
}


def _values(shape):
    return np.resize(np.random.default_rng(0).normal(size=9973).astype(np.float32), shape)


def _estimate(name, shape, url, size):
    spec, logits = CATALOG[name], _values(shape.logits(size))
    request = {"logits": logits, "distribution": {"name": shape.distribution, **shape.options}}
    request |= {"estimator": name, "deadline_s": 600} | shape.fields(size)
    if shape.callback is None:
        table = np.stack([logits, -logits], -1) if shape.distribution == "bernoulli" else logits
        request["reward"] = {"table": table, "joint": False}
    elif shape.path != "/v1/ask":
        traits = {"differentiable": shape.distribution in spec.needs_gradients}
        traits |= _DISTINCT if spec.needs_deterministic else {}
        request["reward"] = {"url": url, **traits, **shape.callback}
    return request


def _episodes(baseline, size):
    rewards = _values((size // 1024, 1024))
    critic = {"values": rewards, "last_values": 0} if baseline == "gae" else {}
    return {"rewards": rewards, "gamma": 0.9, "baseline": {"name": baseline, **critic}}


def _played(steps, size):
    return {"logits": _values((steps, size // steps)), "actions": np.zeros(steps, np.int32)}


def _minibatch(steps, size):
    played = _played(steps, size)
    terms = {"entropy": 0.1, "kl": 0.1, "reference_logits": played["logits"]}
    return played | terms | {"advantages": _values(steps)}


_OTHER_ROUTES = {
    "rollouts": {
        "gae": lambda size: _episodes("gae", size),
        "rloo": lambda size: _episodes("rloo", size),
        "two wide steps": lambda size: _played(2, size) | {"rewards": _values(2)},
    },
    "ppo": {
        "two wide steps": lambda size: _minibatch(2, size),
        "narrow steps": lambda size: _minibatch(size // 64, size),
    },
}
SUBJECTS = (*CATALOG, *_OTHER_ROUTES)


def cases_of(subject, url):
    """For an estimator or a route: each shape's name, its path, and its request at any size."""
    if subject in _OTHER_ROUTES:
        return [(name, f"/v1/{subject}", build) for name, build in _OTHER_ROUTES[subject].items()]
    return [
        (name, shape.path, lambda size, shape=shape: _estimate(subject, shape, url, size))
        for name, shape in SHAPES.items()
        if shape.distribution in CATALOG[subject].distributions
        and subject in (shape.only or [subject])
    ]


def largest(path, build, limits):
    """The size, body and price of the largest such request, to within 3%. None if there is none."""
    found, low, high = None, 128, limits.max_request_memory_bytes // 16
    while high > 1.03 * low + 32:
        size = round((low * high) ** 0.5) // 16 * 16
        if admitted := _admitted(path, build(size), limits):
            found, low = (size, *admitted), size
        else:
            high = size
    return found and (found[0], encode(found[1], MSGPACK), found[2])


def _admitted(path, request, limits):
    try:
        if "estimator" in request and "samples" not in request:
            request["samples"] = _samples_for(request, limits)
        work = _READERS[path](_received(request), limits)
        validation.check_memory(work, price := price_of(work), limits)
    except InvalidRequest:
        return None
    # Time beyond this goes into more chunks, which take no more memory.
    return (request, price) if price.seconds < _MOST_SECONDS else None


def _samples_for(request, limits):
    """Three replicates, unless they have many rows."""
    plain = request | {"estimator": "rloo", "samples": 2}
    policy = validation.read_estimate(_received(plain), limits).policy
    spec = CATALOG[request["estimator"]]
    cost = spec.cost(policy, spec.options().model_dump())
    return max(4, int(cost.least_samples) + 2 * cost.rows * (cost.rows < 9))


def _received(request):
    return decode(encode(request, MSGPACK), MSGPACK)
