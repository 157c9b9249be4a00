"""Entropy, KL, log-probabilities and scores, against autograd on independent formulas."""

import numpy as np
import pytest
import torch
from torch.distributions import Bernoulli, Categorical, kl_divergence

from gradmill_engine.distributions import open_distribution
from gradmill_engine.randomness import Block, Chunk, Noise
from gradmill_protocol.validation import read_ask
from gradmill_protocol.work.layout import FAMILIES
from testbed.wire import on_the_wire
from tests.engine.conformance.compounds import all_subsets, subset_log_probs
from tests.engine.conformance.families import torch_law
from tests.support.engine import DEVICE, LIMITS

CASES = {
    "categorical": ("categorical", (3, 4)),
    "bernoulli": ("bernoulli", (3,)),
    "subset": ({"name": "subset", "k": 3}, (8,)),
    "most_items": ({"name": "subset", "k": 6}, (8,)),
    "poisson": ("poisson", (3,)),
    "geometric": ("geometric", (3,)),
    "binomial": ({"name": "binomial", "total_count": 7}, (3,)),
    "negative_binomial": ({"name": "negative_binomial", "total_count": 2.5}, (3,)),
    "normal": ("normal", (3, 2)),
    "gamma": ("gamma", (3, 2)),
    "tanh_normal": ("tanh_normal", (3, 2)),
    "beta": ("beta", (3, 2)),
}


def policy_of(distribution, logits, **fields):
    request = {"logits": np.asarray(logits, float), "distribution": distribution, "batched": True}
    return read_ask(on_the_wire(request | fields), LIMITS).estimate.policy


def opened(distribution, logits, **fields):
    return open_distribution(policy_of(distribution, logits, **fields), slice(None), DEVICE)


def draws_of(distribution, rows, seed=0):
    everything = slice(0, distribution.problems)
    chunk = Chunk(everything, 0, rows, [Block(seed, 0, everything, rows)])
    return distribution.sample(Noise(chunk, 0, DEVICE))


def law_of(distribution, logits):
    """A torch distribution with a batch of [problems, variables]."""
    name = distribution if isinstance(distribution, str) else distribution["name"]
    if name == "subset":
        subsets = all_subsets(logits.shape[-1], distribution["k"])
        return Categorical(logits=subset_log_probs(logits, subsets)[:, None])
    if name in ("categorical", "bernoulli"):
        return (Categorical if name == "categorical" else Bernoulli)(logits=logits)
    if name == "negative_binomial":
        counts = torch.arange(250.0, dtype=torch.float64)[:, None, None]
        return Categorical(logits=torch_law(distribution, logits).log_prob(counts).permute(1, 2, 0))
    return torch_law(distribution, logits)


def assert_matches(quantity, of_logits, logits, atol=1e-10):
    leaf = torch.tensor(logits, requires_grad=True)
    value = of_logits(leaf).sum(1)
    (gradient,) = torch.autograd.grad(value.sum(), leaf)
    np.testing.assert_allclose(quantity.value.cpu(), value.detach(), atol=atol)
    np.testing.assert_allclose(quantity.gradient.cpu().view(logits.shape), gradient, atol=atol)


def test_every_closed_form_has_a_case():
    assert {n for n, family in FAMILIES.items() if family.has_kl} - CASES.keys() == {"mixed"}


@pytest.mark.parametrize(("distribution", "shape"), CASES.values(), ids=CASES)
def test_entropy_and_kl_match_autograd(distribution, shape):
    logits, other = np.random.default_rng(0).normal(size=(2, 4, *shape))
    own = opened(distribution, 2 * logits, temperature=2.0)
    reference = law_of(distribution, torch.tensor(other))
    kl = own.kl(opened(distribution, other))
    assert_matches(kl, lambda leaf: kl_divergence(law_of(distribution, leaf), reference), logits)
    if own.layout.has_entropy:
        # torch's own trigamma is good to about 1e-9.
        assert_matches(own.entropy(), lambda x: law_of(distribution, x).entropy(), logits, 1e-8)


def test_a_mixed_problem_adds_up_its_parts():
    names, rng = ("bernoulli", "subset", "normal", "geometric"), np.random.default_rng(1)
    parts, alone, pieces = [], [], []
    for distribution, shape in map(CASES.get, names):
        options = {"name": distribution} if isinstance(distribution, str) else distribution
        parts.append(options | {"count": shape[0]})
        pieces.append(rng.normal(size=(2, 4, *shape)))
        alone.append([opened(distribution, each) for each in pieces[-1]])
    joined = np.concatenate([piece.reshape(2, 4, -1) for piece in pieces], 2)
    own, other = (opened({"name": "mixed", "parts": parts}, each) for each in joined)
    for found, each in [
        (own.entropy(), [mine.entropy() for mine, _ in alone]),
        (own.kl(other), [mine.kl(theirs) for mine, theirs in alone]),
    ]:
        torch.testing.assert_close(found.value, sum(part.value for part in each))
        torch.testing.assert_close(
            found.gradient, torch.cat([p.gradient.flatten(1) for p in each], 1)
        )


@pytest.mark.parametrize("distribution", ["categorical", {"name": "subset", "k": 2}])
@pytest.mark.parametrize("mask", [-np.inf, -1e9])
def test_a_masked_category_is_as_if_it_were_absent(distribution, mask):
    logits = np.random.default_rng(2).normal(size=(2, 3, 5))
    wider = np.insert(logits, 1, mask, axis=2)
    (own, other), (masked, masked_other) = (
        [opened(distribution, x) for x in y] for y in (logits, wider)
    )
    for found, plain in [
        (masked.entropy(), own.entropy()),
        (masked.kl(masked_other), own.kl(other)),
    ]:
        np.testing.assert_allclose(found.value.cpu(), plain.value.cpu(), atol=1e-11)
        expected = np.insert(plain.gradient.cpu().numpy(), 1, 0.0, axis=-1)
        np.testing.assert_allclose(found.gradient.cpu(), expected, atol=1e-11)
