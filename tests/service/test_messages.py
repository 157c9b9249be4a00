"""A suggestion leads to the right field or route, and never to another wrong answer."""

import pytest

from tests.service.wire import JSON, THREE_ARMS, post, problem

REQUESTS = {
    "estimate": THREE_ARMS,
    "rollouts": {"rewards": [1, 0]},
    "ppo": {"logits": [[0, 0]], "actions": [0], "advantages": [1]},
}


@pytest.mark.parametrize(
    ("route", "change", "right", "wrong"),
    [
        ("rollouts", {"old_log_probs": [0, 0]}, "/v1/ppo", "behavior_log_probs"),
        ("rollouts", {"loss_mask": [1, 1]}, "Did you mean 'mask'", "action_mask"),
        ("rollouts", {"completion_mask": [1, 1]}, "Did you mean 'mask'", "action_mask"),
        ("rollouts", {"response_mask": [1, 1]}, "Did you mean 'mask'", "action_mask"),
        ("rollouts", {"dones": [1, 1]}, "`terminated` and `truncated` if", "Did you mean"),
        ("rollouts", {"last_values": 0}, "baseline", "last_dones"),
        ("rollouts", {"timeMajor": True}, "Did you mean 'time_major'", "Use one of"),
        ("rollouts", {"behaviour_log_probs": [0]}, "Did you mean 'behavior_log_probs'", "ppo"),
        ("rollouts", {"baseline": "ppo"}, "/v1/ppo", "grpo"),
        ("rollouts", {"baseline": {"name": "gae", "lam": 1}}, "Did you mean 'lambda'", "values"),
        ("rollouts", {"baseline": {"name": "gae", "gamma": 1}}, "beside `rewards`", "lambda"),
        ("ppo", {"ent_coef": 1}, "Did you mean 'entropy'", "Use one of"),
        ("ppo", {"ref_log_probs": [0]}, "reference_logits", "old_log_probs"),
        ("ppo", {"new_log_probs": [0]}, "Use one of", "Did you mean"),
        ("estimate", {"loss_mask": [1]}, "/v1/rollouts", "action_mask"),
        ("estimate", {"reward": {"natural": True}}, "plain", "url"),
        ("estimate", {"distribution": "uniform"}, "categorical", "normal"),
        ("estimate", {"distribution": "lognormal"}, "Use one of", "Did you mean"),
        ("estimate", {"distribution": "bernouli"}, "Did you mean 'bernoulli'", "Use one of"),
        ("estimate", {"unbatched": True}, "Use one of", "Did you mean"),
    ],
)
def test_an_unknown_name(embedded, route, change, right, wrong):
    detail = problem(post(embedded, f"/v1/{route}", REQUESTS[route] | change), 422)
    assert right in detail and wrong not in detail, detail


@pytest.mark.parametrize(
    ("path", "hint"), [("/rollout", "/v1/rollouts?"), ("/v1/grpo", "listed at /docs.")]
)
def test_an_unknown_path(embedded, path, hint):
    assert problem(post(embedded, path, {}), 404).endswith(hint)


@pytest.mark.parametrize("key", ["gamma", "k" * 5000], ids=len)
def test_a_repeated_key_is_refused(embedded, key):
    body = f'{{"rewards": [1, 0], "{key}": 1, "{key}": 0.5}}'
    detail = problem(embedded.http.post("/v1/rollouts", content=body, headers=JSON), 400)
    assert f'duplicate key "{key[:5]}' in detail
