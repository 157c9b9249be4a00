"""The SDK loops over the rounds of `precision`, and hands minibatch seeds to a reward."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import gradmill.torch
from gradmill import RunState, serve_reward

SLOPES = np.linspace(1, 2, 6)
BITS = {"distribution": "bernoulli", "estimator": "rloo", "seed": 1}
PRECISE = BITS | {"precision": 0.3, "samples": 5000}


def test_a_function_is_called_for_each_round_and_the_state_takes_one_step(client):
    sizes, state = [], RunState()

    def reward(samples):
        sizes.append(len(samples))
        return samples @ SLOPES

    reply = client.estimate(np.zeros(6), reward=reward, state=state, **PRECISE)
    assert len(sizes) > 2 and sum(sizes) == reply.diagnostics.evaluations
    assert reply.diagnostics.precision <= 0.3 and state.text == reply.state != "new"
    with ThreadPoolExecutor(2) as pool:
        spread = client.estimate(np.zeros(6), reward=reward, executor=pool, max_rows=50, **PRECISE)
    np.testing.assert_array_equal(spread.gradient, reply.gradient)


def test_a_failure_in_a_later_round_keeps_the_rounds_before(client):
    calls = []

    def reward(samples):
        calls.append(samples)
        return samples @ SLOPES if len(calls) < 3 else 1 / 0

    with pytest.raises(ZeroDivisionError) as caught:
        client.estimate(np.zeros(6), reward=reward, **PRECISE)
    reply = client.tell(caught.value.ask, caught.value.ask.samples @ SLOPES)
    while isinstance(reply, gradmill.TellProgress):
        reply = client.tell(reply.ask, reply.ask.samples @ SLOPES)
    whole = client.estimate(np.zeros(6), reward=lambda samples: samples @ SLOPES, **PRECISE)
    np.testing.assert_array_equal(reply.gradient, whole.gradient)


def test_a_rewards_own_parameters_learn_from_all_rounds(client):
    logits, seen = torch.zeros(6, dtype=torch.float64, requires_grad=True), []
    slopes = torch.tensor(SLOPES, requires_grad=True)

    def reward(samples):
        seen.append(samples)
        return samples @ slopes

    objective = gradmill.torch.estimate(client, logits, reward, **PRECISE)
    objective.value.backward()
    assert len(seen) > 2
    torch.testing.assert_close(slopes.grad, torch.cat(seen).mean(0))
    np.testing.assert_array_equal(logits.grad, objective.reply.gradient)


def on_a_minibatch(samples, minibatch_seeds):
    return samples @ np.random.default_rng(minibatch_seeds[0]).normal(size=(6, 5))


def test_minibatch_seeds_reach_a_function_wherever_it_runs(client):
    fields = BITS | {"per_example": True, "samples": 30}
    local = client.estimate(np.zeros(6), reward=on_a_minibatch, **fields)
    with ThreadPoolExecutor(2) as pool, serve_reward(on_a_minibatch) as served:
        spread = client.estimate(np.zeros(6), reward=on_a_minibatch, executor=pool, **fields)
        called = client.estimate(np.zeros(6), url=served.url, max_rows=7, **fields)
    for reply in (spread, called):
        np.testing.assert_allclose(reply.diagnostics.interval, local.diagnostics.interval)
    plain = client.estimate(np.zeros(6), reward=lambda x: np.outer(x @ SLOPES, [1, 3]), **fields)
    assert plain.diagnostics.status == "ok"
