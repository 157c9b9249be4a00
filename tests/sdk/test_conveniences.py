"""What people try first with the SDK works, or says what to send."""

import copy
import inspect

import msgspec
import numpy as np
import pytest
import torch

import gradmill
import gradmill.torch
from gradmill_protocol.wire.replies import EstimateReply

BATCH = {"distribution": "bernoulli", "batched": True, "samples": 4, "seed": 0}


def test_a_column_of_rewards_is_accepted_and_a_grid_is_told_its_shape(client):
    logits = np.zeros((100, 5))
    flat = client.estimate(logits, lambda x, _: x.sum(1), **BATCH)
    column = client.estimate(logits, lambda x, _: x.sum(1, keepdims=True), **BATCH)
    np.testing.assert_array_equal(column.gradient, flat.gradient)
    with pytest.raises(gradmill.InvalidRequest, match=r"shape \[100, 4\].*send \[400\]"):
        client.estimate(logits, lambda x, _: x.sum(1).reshape(100, 4), **BATCH)


def test_the_seed_of_torch_repeats_a_gradient(client):
    def gradient():
        step = gradmill.torch.estimate(client, torch.zeros(50), lambda x: x.double().sqrt())
        return step.reply.gradient

    with torch.random.fork_rng():
        torch.manual_seed(0)
        first, second = gradient(), gradient()
        torch.manual_seed(0)
        np.testing.assert_array_equal(gradient(), first)
    assert not np.array_equal(first, second)


def test_other_libraries_forms_are_told_what_to_send(client, embedded):
    policy = torch.distributions.Categorical(logits=torch.zeros(3))
    for call in (
        lambda: client.estimate(policy, table=[1, 2, 3]),
        lambda: client.estimate(policy.logits, table=[1, 2, 3], distribution=policy),
        lambda: gradmill.torch.estimate(client, policy, table=[1, 2, 3]),
    ):
        with pytest.raises(gradmill.InvalidRequest, match=r"its parameters.*`distribution`"):
            call()
    with pytest.raises(gradmill.InvalidRequest, match=r"Use `categorical`.*`sizes`"):
        client.estimate([0, 0, 0], table=[1, 2, 3], distribution="MultiDiscrete")
    body = msgspec.msgpack.encode({"logits": np.zeros(3, np.float32).tobytes()})
    headers = {"Content-Type": "application/msgpack", "Accept": "application/json"}
    reply = embedded.http.post("/v1/ask", content=body, headers=headers)
    assert '{"dtype": "float32", "shape"' in reply.json()["detail"]


def test_a_group_that_is_too_large_names_k(client):
    request = {"distribution": "bernoulli", "table": [[0, 1]], "samples": 2}
    with pytest.raises(gradmill.InvalidRequest, match=r"Raise `samples`, or lower .*`k` to 2"):
        client.estimate([0.0], estimator="rodeo", **request)
    assert client.estimate([0.0], estimator={"name": "rodeo", "k": 2}, **request).unbiased


def test_a_batched_step_prints_in_a_few_lines(client):
    fields = BATCH | {"state": gradmill.RunState(), "differentiable": True}
    step = gradmill.torch.estimate(client, torch.zeros(100, 9), lambda x, _: x.sum(1), **fields)
    assert len(repr(step)) < 1000 and "shape (100, 9)" in repr(step)


def test_a_client_shows_its_results_type_and_can_be_copied(client):
    assert inspect.signature(client.estimate).return_annotation is EstimateReply
    assert client.ready()
    with copy.deepcopy(client) as twin:
        assert twin.estimate([0, 0], table=[0, 4]).gradient == pytest.approx([-1, 1])
    assert client.ready()


@pytest.mark.parametrize("samples", [2, 16, 81], ids=["values", "gradients", "exact"])
@pytest.mark.parametrize("sizes", [None, [2, 3, 4, 3]], ids=["rows", "flat"])
def test_auto_always_gives_a_differentiable_function_points(client, samples, sizes):
    worth, shapes = np.arange(12.0).reshape(12 if sizes else (4, 3)), set()

    def reward(points):
        shapes.add(points.shape[1:])
        return np.tensordot(points, worth, worth.ndim), np.broadcast_to(worth, points.shape)

    fields = {"differentiable": True, "deterministic": True, "samples": samples, "seed": 0}
    reply = client.estimate(0 * worth, reward, sizes=sizes, **fields)
    assert reply.estimator == {2: "rloo", 16: "corrected_reinmax", 81: "exact"}[samples]
    with gradmill.serve_reward(reward) as callback:
        for format in ("json", "msgpack"):
            source = {"url": callback.url, "format": format}
            served = client.estimate(0 * worth, sizes=sizes, **source, **fields)
            np.testing.assert_allclose(served.gradient, reply.gradient, atol=1e-9)
    assert shapes == {worth.shape}
    if samples == 81:
        exact = client.estimate(0 * worth, table=worth, sizes=sizes)
        np.testing.assert_allclose(reply.gradient, exact.gradient, atol=1e-9)


def test_a_named_estimator_that_needs_only_values_passes_samples(client):
    fields = {"differentiable": True, "estimator": "rloo", "samples": 8, "seed": 0}
    reply = client.estimate([0, 0, 0], np.arange(3.0).take, **fields)
    with gradmill.serve_reward(np.arange(3.0).take) as callback:
        served = client.estimate([0, 0, 0], url=callback.url, **fields)
    assert served.gradient == pytest.approx(reply.gradient)
