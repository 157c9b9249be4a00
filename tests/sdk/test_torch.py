"""The torch adapter against autograd on problems that are small enough to enumerate."""

import itertools
import math

import pytest
import torch
from torch.distributions import Bernoulli, Categorical
from torch.testing import assert_close

import gradmill
import gradmill.torch

BITS = torch.tensor(list(itertools.product([0.0, 1.0], repeat=3)), dtype=torch.float64)
LIMIT = 5.5


def parameters(*shape, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float64).requires_grad_()


def probabilities(logits):
    """[..., 3] logits to the probability of each row of BITS."""
    return Bernoulli(logits=logits.unsqueeze(-2)).log_prob(BITS).sum(-1).exp()


def assert_same_gradients(value, exact, inputs):
    assert_close(value, exact)
    assert_close(
        torch.autograd.grad(value, inputs, retain_graph=True), torch.autograd.grad(exact, inputs)
    )


def errors_in_standard_errors(estimate, exact, inputs, copies=3000):
    """Each copy of the inputs is one problem of a batch, and so one independent estimate."""
    copied = [x.detach().expand(copies, *x.shape).clone().requires_grad_() for x in inputs]
    found = torch.cat(torch.autograd.grad(estimate(*copied).sum(), copied), 1)
    wanted = torch.cat(torch.autograd.grad(exact, inputs))
    return ((found.mean(0) - wanted) / (found.std(0) / math.sqrt(copies) + 1e-9)).abs().max()


def test_loss_trains_a_network_and_a_reward_as_autograd_would(client):
    network, decoder, inputs = (
        parameters(4, 3, seed=0),
        parameters(3, seed=1),
        parameters(5, 4, seed=2),
    )
    logits = inputs @ network

    def reward(bits, problems):
        # The last term depends on the logits themselves, as an ELBO's log q does.
        return (bits @ decoder + problems).sin() - (bits * logits[problems]).sum(1)

    rewards = torch.stack([reward(BITS, torch.full((8,), problem)) for problem in range(5)])
    exact = (probabilities(logits) * rewards).sum(1)
    step = gradmill.torch.estimate(
        client, logits, reward, distribution="bernoulli", batched=True, deterministic=True
    )
    assert step.reply.diagnostics.status == ["exact"] * 5
    weights = torch.arange(5.0, dtype=torch.float64)
    assert_close(
        torch.autograd.grad(step.value, [network, decoder], weights, retain_graph=True),
        torch.autograd.grad(exact, [network, decoder], weights, retain_graph=True),
    )
    assert_same_gradients(step.loss, -exact.mean(), [network, decoder])


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_a_table_with_a_forbidden_category_in_any_dtype(client, dtype):
    logits = torch.tensor([0, 1, -math.inf, 0.5], dtype=dtype, requires_grad=True)
    step = gradmill.torch.estimate(client, logits, table=[1, 2, 100, 3])
    step.loss.backward()
    assert step.loss.item() == pytest.approx(-2.120872)
    expected = torch.tensor([0.208845, 0.061219, 0, -0.270064], dtype=dtype)
    assert_close(logits.grad, expected, atol=1e-6, rtol=torch.finfo(dtype).eps)


@pytest.mark.parametrize("sizes", [None, [2, 4]])
def test_a_differentiable_reward_gets_categorical_samples_one_hot(client, sizes):
    logits = parameters(6, seed=0) if sizes else parameters(2, 3, seed=0)
    slopes = parameters(6, seed=1)
    first, second = logits.split(sizes) if sizes else logits
    exact = sum(
        p * q * (slopes[i] + slopes[len(first) + j]).square()
        for i, p in enumerate(first.softmax(0))
        for j, q in enumerate(second.softmax(0))
    )
    step = gradmill.torch.estimate(
        client,
        logits,
        lambda points: (points.flatten(1) @ slopes).square(),
        sizes=sizes,
        estimator="exact",
        deterministic=True,
        differentiable=True,
    )
    assert_same_gradients(step.value, exact, [logits, slopes])


@pytest.mark.parametrize(
    ("estimator", "unbiased"),
    [(name, True) for name in ("auto", "rloo", "disarm", "ram", "rebar", "muprop", "double_cv")]
    + [("gumbel_softmax", False)],
)
def test_sampled_gradients_are_unbiased_for_logits_and_reward_alike(client, estimator, unbiased):
    logits, slopes = parameters(3, seed=3), parameters(3, seed=4)
    exact = probabilities(logits) @ (BITS @ slopes).square()

    def estimate(logits, slopes):
        return gradmill.torch.estimate(
            client,
            logits,
            lambda bits, problems: (bits * slopes[problems]).sum(1).square(),
            distribution="bernoulli",
            batched=True,
            differentiable=True,
            estimator=estimator,
            samples=8,
            seed=0,
        ).value

    assert (errors_in_standard_errors(estimate, exact, [logits, slopes]) < LIMIT) == unbiased


@pytest.mark.parametrize(("k", "deterministic"), [(2, False), (3, True), (None, False)])
def test_vimco_trains_both_through_its_own_objective(client, k, deterministic):
    logits, joint = parameters(3, seed=5), parameters(3, seed=6)
    groups = torch.cartesian_prod(*[torch.arange(3)] * (k or 4))
    log_q = logits.log_softmax(0)
    bounds = (joint - log_q)[groups].logsumexp(1) - math.log(k or 4)
    exact = log_q[groups].sum(1).exp() @ bounds

    def estimate(logits, joint):
        value = gradmill.torch.estimate(
            client,
            logits,
            lambda z, problems: (joint - logits.log_softmax(1))[problems, z],
            batched=True,
            deterministic=deterministic,
            estimator={"name": "VIMCO", "k": k},
            samples=13,
            seed=0,
        ).value
        assert abs(value.mean() - exact) < LIMIT * value.std() / math.sqrt(len(value))
        return value

    assert errors_in_standard_errors(estimate, exact, [logits, joint]) < LIMIT


def test_nested_calls_differentiate_a_layer_that_depends_on_another(client):
    logits, up, slopes = parameters(3, seed=7), parameters(3, seed=8), parameters(3, seed=9)
    scores = ((BITS[:, None] + BITS) @ slopes).square()
    exact = probabilities(logits) @ (probabilities(BITS * up) * scores).sum(1)
    fields = {"distribution": "bernoulli", "batched": True, "estimator": "disarm", "samples": 2}

    def estimate(logits, up, slopes):
        def reward(first, problems):
            def score(second, rows):
                return ((first[rows] + second) * slopes[problems][rows]).sum(1).square()

            return gradmill.torch.estimate(
                client, first * up[problems], score, seed=1, **fields
            ).value

        return gradmill.torch.estimate(client, logits, reward, seed=0, **fields).value

    assert errors_in_standard_errors(estimate, exact, [logits, up, slopes]) < LIMIT


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_autograd_supplies_the_gradients_at_points(client, mode):
    logits, table = parameters(2, 3, seed=0), parameters(3, 3, seed=1).detach()
    request = {"estimator": "gumbel_softmax", "samples": 8, "seed": 1, "differentiable": True}
    with mode():
        step = gradmill.torch.estimate(
            client, logits, lambda x: ((x[:, 0] @ table) * x[:, 1]).sum(1), **request
        )
    assert_close(step.reply.gradient, client.estimate(logits, table=table, **request).gradient)


def test_a_reward_may_be_computed_row_by_row_or_outside_torch(client):
    logits, table = parameters(3, seed=0), parameters(3, seed=1)
    for reward, inputs in (
        (lambda samples: [table[sample] for sample in samples], [logits, table]),
        (lambda samples: table.detach().numpy()[samples], [logits]),
    ):
        step = gradmill.torch.estimate(client, logits, reward, deterministic=True)
        assert_same_gradients(step.value, logits.softmax(0) @ table, inputs)


def test_what_would_be_a_silently_missing_gradient_is_refused(client):
    logits, table = parameters(3, seed=0), parameters(3, seed=1)
    for reward in ({"table": table}, {"factors": [([0], table)]}):
        with pytest.raises(gradmill.InvalidRequest, match="would get none"):
            gradmill.torch.estimate(client, logits, **reward)
    with pytest.raises(gradmill.InvalidRequest, match="no path from the points"):
        gradmill.torch.estimate(
            client, logits, lambda x: table[x.argmax(1)], estimator="reinmax", differentiable=True
        )
    step = gradmill.torch.estimate(client, logits, table=table.detach())
    with pytest.raises(RuntimeError, match="first derivatives only"):
        torch.autograd.grad(step.loss, logits, create_graph=True)


async def test_rollouts_give_the_policy_gradient_through_the_async_client(client):
    logits = parameters(2, 3, 4, seed=0)
    actions = torch.tensor([[0, 3, 1], [2, 2, 0]])
    rewards = torch.tensor([[1.0, 0.0, 2.0], [5.0, math.nan, math.nan]])
    async with gradmill.AsyncClient(client.session.url) as awaiting:
        step = await gradmill.torch.rollouts(
            awaiting, rewards, logits=logits, actions=actions, lengths=[3, 1], baseline="none"
        )
    to_go = torch.tensor([[3, 2, 2], [5, 0, 0]])
    surrogate = -(Categorical(logits=logits).log_prob(actions) * to_go).sum() / 2
    assert step.value.item() == 4
    assert_close(torch.autograd.grad(step.loss, logits), torch.autograd.grad(surrogate, logits))
