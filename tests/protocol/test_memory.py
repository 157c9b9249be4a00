"""What the bound on a request's memory admits and refuses. `make limits` measures the bytes."""

import jiter
import numpy as np
import pytest
from msgspec.structs import replace

from gradmill_protocol.catalog.prices import price_of
from gradmill_protocol.validation import check_memory, read_estimate
from gradmill_protocol.wire.encoding import JSON, decode
from gradmill_protocol.wire.errors import LimitExceeded
from gradmill_protocol.wire.limits import Limits
from gradmill_protocol.work.estimates import FactorGroup, Tables
from gradmill_protocol.work.layout import Layout, Policy

CALLBACK = {"url": "http://reward.test", "differentiable": True}
PACKED = CALLBACK | {"format": "msgpack"}
DROPPING = {"reward": CALLBACK | {"on_missing": "drop"}, "samples": 2**16}


def check(problems, shape, distribution="categorical", reward=CALLBACK, samples=256, **fields):
    """A request whose tensors take no memory."""
    request = {"logits": [0, 0], "distribution": distribution, "reward": reward, **fields}
    layout = Layout(distribution, shape)
    logits = np.broadcast_to(np.float32(0), (problems, *layout.engine_shape))
    work = replace(read_estimate(request, Limits()), policy=Policy(layout, logits), samples=samples)
    if "table" in reward:
        work.reward = Tables([FactorGroup(shape, np.zeros((1, 1), int), logits)], separable=True)
    check_memory(work, price_of(work), Limits())
    return price_of(work).peak_bytes


@pytest.mark.parametrize("estimator", ["auto", "rloo"])
@pytest.mark.parametrize("reward", [CALLBACK, {"table": [1, 2]}])
@pytest.mark.parametrize(("problems", "size"), [(2**15, 2**10), (256, 150_000), (1, 2**25)])
def test_the_documented_sizes_are_admitted(problems, size, reward, estimator):
    assert check(problems, (size,), reward=reward, estimator=estimator) > 2**30


def test_a_batch_may_hold_as_many_logits_as_a_tensor():
    assert check(Limits().max_elements // 1024, (1024,)) > 2**31


@pytest.mark.parametrize(
    ("problems", "bits", "fields", "hint", "remedy"),
    [
        (1, 2**25, {}, "One problem is computed whole", {"problems": 32, "shape": (2**20,)}),
        (1, 2**25, {"estimator": "arms"}, "One problem is computed whole", {"shape": (2**20,)}),
        (1, 11_584, {"estimator": "ram", "samples": 23_169}, "use `rloo`.", {"estimator": "rloo"}),
        (1, 9 * 10**6, {"estimator": "st_gumbel"}, "msgpack", {"reward": PACKED}),
        (384, 2**18, {}, 'set `diagnostics` to "summary"', {"diagnostics": "summary"}),
        (2**10, 2**18, {}, "To fit, split the batch[.]", {"problems": 256}),
        (1, 2**12, DROPPING, "lower `samples` to 16,384", {"samples": 2**14}),
    ],
)
def test_a_refusal_names_the_setting_and_a_remedy_that_works(problems, bits, fields, hint, remedy):
    request = {"problems": problems, "shape": (bits,), "distribution": "bernoulli", **fields}
    with pytest.raises(LimitExceeded, match=f"MAX_REQUEST_MEMORY_BYTES.*{hint}"):
        check(**request)
    check(**request | remedy)


def test_decoding_keeps_no_ids_or_secrets():
    jiter.cache_clear()
    for number in range(100):
        decode(b'{"id": "%024d"}' % number, JSON)
    assert jiter.cache_usage() <= 1
