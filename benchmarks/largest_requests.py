"""For each estimator, the admitted requests that take the most memory. `limits.py` sends them.

Memory grows with the logits and with one replicate, and hardly with `samples`. So each request has
few samples, and as many logits as the limits admit, in one of several shapes.
"""

import numpy as np

from gradmill_protocol import validation
from gradmill_protocol.catalog.estimators import CATALOG
from gradmill_protocol.catalog.prices import price_of
from gradmill_protocol.wire.encoding import MSGPACK, decode, encode
from gradmill_protocol.wire.errors import InvalidRequest

_MOST_SECONDS = 5
# For each: its distribution, and its logits' shape at a given size.
SHAPES = {
    "one variable": ("categorical", lambda size: (size,)),
    "many variables": ("categorical", lambda size: (size // 4, 4)),
    "a batch": ("categorical", lambda size: (256, size // 256)),
    "bits": ("bernoulli", lambda size: (size,)),
    "reals": ("normal", lambda size: (size // 2, 2)),
}


def _request(name, shape_name, size, url):
    """With a table, unless none fits or `auto` would answer it in closed form."""
    distribution, shape_of = SHAPES[shape_name]
    logits = np.resize(np.random.default_rng(0).normal(size=9973), shape_of(size)).astype("f2")
    request = {"logits": logits, "distribution": distribution, "estimator": name}
    request |= {"batched": shape_name == "a batch", "deadline_s": 600}
    if name == "auto" or distribution == "normal":
        differentiable = distribution in CATALOG[name].needs_gradients
        return request | {"reward": {"url": url, "differentiable": differentiable}}
    table = np.stack([logits, -logits], -1) if distribution == "bernoulli" else logits
    return request | {"reward": {"table": table, "joint": False}}


def largest_requests(name, limits, url):
    """For each shape that this estimator serves: its name, its size, the body, and its price."""
    spec = CATALOG[name]
    for shape, (distribution, _) in SHAPES.items():
        size = limits.max_elements if distribution in spec.distributions else 0
        while size >= 256 and not (found := _admitted(_request(name, shape, size, url), limits)):
            size //= 2
        if size >= 256:
            yield shape, size, *found


def _admitted(request, limits):
    try:
        policy = validation.read_estimate(_received(request | {"estimator": "rloo"}), limits).policy
        spec = CATALOG[request["estimator"]]
        least = spec.cost(policy, spec.options().model_dump()).least_samples
        request = request | {"samples": max(int(least), 4)}
        price = price_of(validation.read_estimate(_received(request), limits))
    except InvalidRequest:
        return None
    # Time beyond this goes into more chunks, which take no more memory.
    return (encode(request, MSGPACK), price) if price.seconds < _MOST_SECONDS else None


def _received(request):
    return decode(encode(request, MSGPACK), MSGPACK)
