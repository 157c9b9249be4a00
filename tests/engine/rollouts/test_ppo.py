"""/v1/ppo against autograd through torch.distributions, for every distribution."""

import itertools
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from torch import distributions as d

from gradmill_protocol.wire.errors import InvalidRequest
from gradmill_protocol.work.layout import DISTRIBUTIONS
from tests.engine.conformance.compounds import all_subsets, subset_log_probs
from tests.engine.conformance.families import torch_law
from tests.support.rollouts import in_pieces_of, ppo, rollouts

STEPS, TEMPERATURE, CLIP = 40, 0.8, 0.25
SUBSETS = all_subsets(4, 2)
RANKINGS = torch.tensor(list(itertools.permutations(range(4), 2)))


def ranking(logits):
    first = logits.log_softmax(-1)
    taken = torch.eye(4, dtype=torch.bool)[RANKINGS[:, 0]]
    second = logits[:, None].masked_fill(taken, -torch.inf).log_softmax(-1)
    return d.Categorical(logits=first[:, RANKINGS[:, 0]] + second[:, range(12), RANKINGS[:, 1]])


@dataclass
class Part:
    """One variable. `law` takes [steps, width], and `outcomes` lists what its indices stand for."""

    options: dict
    width: int
    law: object
    outcomes: object = None
    kl: object = d.kl_divergence
    has_entropy: bool = True

    def sent(self, samples):
        return samples[:, None] if self.outcomes is None else self.outcomes[samples]


def kl_by_sum(p, q):
    counts = torch.arange(400.0, dtype=torch.float64)[:, None]
    return (p.log_prob(counts).exp() * (p.log_prob(counts) - q.log_prob(counts))).sum(0)


PARTS = {
    "categorical": Part({"sizes": [3]}, 3, lambda x: d.Categorical(logits=x)),
    "bernoulli": Part({}, 1, lambda x: d.Bernoulli(logits=x[:, 0])),
    "subset": Part(
        {"count": 4, "k": 2},
        4,
        lambda x: d.Categorical(logits=subset_log_probs(x, SUBSETS)),
        SUBSETS,
    ),
    "geometric": Part({}, 1, lambda x: d.Geometric(logits=x[:, 0])),
    "normal": Part({}, 2, lambda x: d.Normal(x[:, 0], x[:, 1].exp())),
    "gamma": Part({}, 2, lambda x: d.Gamma(x[:, 0].exp(), x[:, 1].exp())),
    "beta": Part({}, 2, lambda x: d.Beta(x[:, 0].exp(), x[:, 1].exp())),
    "tanh_normal": Part({}, 2, partial(torch_law, "tanh_normal"), has_entropy=False),
    "poisson": Part({}, 1, lambda x: d.Poisson(x[:, 0].exp()), has_entropy=False),
    "binomial": Part(
        {"total_count": 5}, 1, lambda x: d.Binomial(5, logits=x[:, 0]), has_entropy=False
    ),
    "negative_binomial": Part(
        {"total_count": 2.5},
        1,
        lambda x: d.NegativeBinomial(2.5, logits=x[:, 0]),
        kl=kl_by_sum,
        has_entropy=False,
    ),
    "ranking": Part({"count": 4, "k": 2}, 4, ranking, RANKINGS, kl=None, has_entropy=False),
}
CASES = [[name] for name in PARTS] + [list(PARTS)[:7], list(PARTS)]


def distribution_of(names):
    if len(names) > 1:
        return {"name": "mixed", "parts": [{"name": n, **PARTS[n].options} for n in names]}
    options = PARTS[names[0]].options
    return {"name": names[0]} | {k: v for k, v in options.items() if k in ("k", "total_count")}


def test_the_cases_cover_every_distribution():
    assert {distribution_of(names)["name"] for names in CASES} == set(DISTRIBUTIONS)


@pytest.mark.parametrize("names", CASES, ids="+".join)
def test_the_gradient_matches_autograd(names, monkeypatch):
    in_pieces_of(8, monkeypatch)
    torch.manual_seed(0)
    parts = [PARTS[name] for name in names]
    widths = [part.width for part in parts]
    logits, reference = 0.5 * torch.randn(2, STEPS, sum(widths), dtype=torch.float64)
    logits.requires_grad_()
    laws, references = (
        [part.law(x) for part, x in zip(parts, (each / TEMPERATURE).split(widths, 1), strict=True)]
        for each in (logits, reference)
    )
    samples = [law.sample() for law in laws]
    log_probs = sum(law.log_prob(sample) for law, sample in zip(laws, samples, strict=True))
    old = (log_probs.detach() + 0.3 * torch.randn(STEPS)).clamp(max=0)
    live, raw = torch.rand(STEPS) < 0.8, torch.randn(STEPS, dtype=torch.float64)
    advantages, ratios = (raw - raw[live].mean()) / raw[live].std(), (log_probs - old).exp()
    terms = torch.min(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
    figures = {
        "clip_fraction": ((ratios - 1).abs() > CLIP).double(),
        "approx_kl": ratios - 1 - ratios.log(),
    }
    request = {"reference_logits": reference.numpy()}
    if all(part.has_entropy for part in parts):
        figures["entropy"], request["entropy"] = sum(law.entropy() for law in laws), 0.3
        terms = terms + 0.3 * figures["entropy"]
    if all(part.kl for part in parts):
        pairs = zip(parts, laws, references, strict=True)
        figures["kl"], request["kl"] = sum(part.kl(p, q) for part, p, q in pairs), 0.7
        terms = terms - 0.7 * figures["kl"]
    objective = terms[live].mean()
    (expected,) = torch.autograd.grad(objective, logits, retain_graph=True)

    actions = torch.cat([p.sent(s).double() for p, s in zip(parts, samples, strict=True)], 1)
    tensors = {"logits": logits, "actions": actions, "advantages": raw, "old_log_probs": old}
    tensors = {name: tensor.detach().numpy().copy() for name, tensor in tensors.items()}
    for array in tensors.values():
        array[~live] = np.nan
    policy = {"distribution": distribution_of(names), "temperature": TEMPERATURE}
    reply = ppo(**request, **tensors, **policy, mask=live.numpy(), clip=CLIP, normalize=True)
    np.testing.assert_allclose(reply["gradient"], expected, atol=1e-10)
    np.testing.assert_allclose(reply["log_probs"], log_probs.detach() * live, atol=1e-10)
    assert reply["objective"] == pytest.approx(objective.item())
    means = {name: figure[live].mean().item() for name, figure in figures.items()}
    assert reply["diagnostics"] == pytest.approx({"entropy": None, "kl": None} | means)
    assert 0.1 < means["clip_fraction"] < 0.9

    # Without old log-probabilities it is the plain policy gradient, as rollouts give it.
    (plain,) = torch.autograd.grad((raw * log_probs)[live].mean(), logits)
    played = {"logits": tensors["logits"], "actions": tensors["actions"], "mask": live.numpy()}
    for found in (
        ppo(**played, **policy, advantages=raw.numpy()),
        rollouts(**played, **policy, rewards=raw.numpy(), baseline="none"),
    ):
        np.testing.assert_allclose(found["gradient"], plain, atol=1e-10)


@pytest.mark.parametrize(
    ("request_", "gradient"),
    [
        (
            {"distribution": "tanh_normal", "logits": [[0.3, -0.5], [1, -0.5]]}
            | {"actions": np.tanh([0.8, 1.6]), "advantages": [1, -1]},
            [[0.67957, -0.160215], [-0.815485, 0.010709]],
        ),
        (
            {
                "distribution": "beta",
                "logits": np.log([[2, 3]]),
                "actions": [0.25],
                "advantages": [1],
            },
            [[-0.605922, 0.886954]],
        ),
    ],
)
def test_bounded_actions_worked_out_by_hand(request_, gradient):
    np.testing.assert_allclose(ppo(**request_)["gradient"], gradient, atol=1e-6)


@pytest.mark.parametrize("floats", [np.float32, np.float64])
def test_an_action_that_rounded_to_one_is_the_float32_next_to_it(floats):
    request = {"distribution": "tanh_normal", "logits": [[8, 0], [-8, 0]], "advantages": [1, 1]}
    ones = np.float32([1, -1])
    rounded = ppo(**request, actions=ones.astype(floats))
    np.testing.assert_equal(rounded, ppo(**request, actions=np.nextafter(ones, 0)))
    assert 8 + 2 * rounded["gradient"][0, 0] == pytest.approx(np.arctanh(1 - 2.0**-24))


BOUNDED = {"logits": [[0, 0], [0, 0]]}
TWO = {"logits": [[0, 0, 0], [0, 1, 0]], "actions": [0, 1], "advantages": [1, -1]}


def test_a_forbidden_category_counts_in_neither_entropy_nor_kl():
    terms = {"entropy": 0.5, "kl": 0.5, "reference_logits": [[1, 0, 9], [0, 0, 9]]}
    masked = ppo(**TWO, **terms, action_mask=[[1, 1, 0]] * 2)
    terms["reference_logits"] = [[1, 0], [0, 0]]
    smaller = ppo(**TWO | {"logits": [[0, 0], [0, 1]]}, **terms)
    np.testing.assert_allclose(masked["gradient"], np.pad(smaller["gradient"], ((0, 0), (0, 1))))
    assert masked["diagnostics"] == pytest.approx(smaller["diagnostics"])


def test_an_infinite_ratio_is_clipped_or_named():
    reply = ppo(**TWO, old_log_probs=[-9999, -0.5])
    assert not reply["gradient"][0].any() and reply["diagnostics"]["approx_kl"] is None
    with pytest.raises(InvalidRequest, match=r"In step 1.*too large"):
        ppo(**TWO, old_log_probs=[-1, -9999])


def test_a_minibatch_with_no_live_step_has_no_gradient():
    reply = ppo(**TWO, mask=[0, 0], entropy=1, normalize=True)
    assert not reply["gradient"].any() and reply["objective"] == 0


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"kl": 0.1}, "needs `reference_logits`"),
        ({"distribution": "poisson", "actions": [[0] * 3] * 2, "entropy": 1}, "entropy.*poisson"),
        (
            {
                "distribution": {"name": "ranking", "k": 1},
                "kl": 1,
                "reference_logits": TWO["logits"],
            },
            "kl.*ranking",
        ),
        ({"kl": 1, "reference_logits": [[0, 0, 0], [0, 0, -np.inf]]}, "step 1.*infinite"),
        ({"reference_logits": [0, 0, 0]}, "shape of `logits`"),
        ({"advantages": [[1, 1], [1, 1]]}, "Flatten"),
        ({"advantages": [1, None]}, "step 1"),
        ({"old_log_probs": [0.3, 0.6]}, "logarithms"),
        ({"actions": [0, 3]}, "step 1.*out of range"),
        ({"clip": -0.1}, "clip"),
        ({"clip_high": -0.1}, "clip_high"),
        (BOUNDED | {"distribution": "tanh_normal", "actions": [1, 2]}, "step 1.*from -1 to 1"),
        (BOUNDED | {"distribution": "tanh_normal", "entropy": 1}, "entropy.*tanh_normal"),
        (BOUNDED | {"distribution": "beta", "actions": [0.5, 1]}, "step 1.*between 0 and 1"),
        (BOUNDED | {"distribution": "beta", "actions": [-0.5, 0.5]}, "step 0.*between 0 and 1"),
    ],
)
def test_refusals(change, words):
    with pytest.raises(InvalidRequest, match=words):
        ppo(**TWO | change)


def normal_steps(actions, **fields):
    logits = np.zeros((*actions.shape, 2))
    return {"logits": logits, "actions": actions, "distribution": "normal", **fields}


@pytest.mark.parametrize("bounds", [(-1, 1), (0, None), (None, 0.5)])
def test_clipped_normal_actions_are_refused(bounds):
    actions = np.random.default_rng(0).normal(size=(64, 3))
    actions[:, 0], actions[:, 2] = 0, actions[:, 2].clip(*bounds)
    for send, field in ((ppo, "advantages"), (rollouts, "rewards")):
        with pytest.raises(InvalidRequest, match=r"of variable 2 was clipped.*before clipping"):
            send(**normal_steps(actions), **{field: actions[:, 1]})


def test_other_equal_actions_are_not_taken_for_clipped_ones():
    rng = np.random.default_rng(0)
    draws, live = rng.normal(size=(400, 20)), np.arange(400) < 300
    requests = {
        "rounded": normal_steps(draws.round(1)),
        "bfloat16": normal_steps(torch.tensor(3 + draws / 50).bfloat16().double().numpy()),
        "repeated": normal_steps(draws[rng.integers(30, size=400)]),
        "padded": normal_steps((draws + 10) * live[:, None], mask=live),
    }
    for name, request in requests.items():
        assert ppo(**request, advantages=draws[:, 0])["gradient"].any(), name
