"""What is kept of a long run, and what is said of rewards whose trend is known."""

import numpy as np
import pytest
from scipy.signal import lfilter

from gradmill_protocol.runs import MOST_OLDER_STEPS, Filing, OlderSteps, Run, merged, summary_of


def statuses(rewards):
    run = Run("name", "id", 0.0, 0.0)
    for step, reward in enumerate(rewards):
        run.add(Filing(str(step), 0.0, {"expected_reward": float(reward)}))
        yield summary_of(run)["status"]


@pytest.mark.parametrize("correlation", [0, 0.5])
def test_noise_is_seldom_called_improving(correlation):
    noise = lfilter([1], [1, -correlation], np.random.default_rng(0).normal(size=(30, 200)))
    found = np.array([list(statuses(rewards))[19:] for rewards in noise])
    assert (found == "improving").mean() < 0.05
    assert (found == "flat").mean() > 0.9


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (1e6, 1), (0, 1e-200), (0, 1e100)])
@pytest.mark.parametrize(
    ("trend", "status"),
    [
        (np.linspace(0, 2, 1000), "improving"),
        (np.linspace(0, -2, 1000), "worsening"),
        (np.r_[np.linspace(0, 100, 990), np.linspace(100, 0, 10)], "worsening"),
    ],
    ids=["slow rise", "slow fall", "sudden fall"],
)
def test_a_trend_is_found_at_any_scale(trend, status, offset, scale):
    rewards = trend + np.random.default_rng(0).normal(size=1000)
    assert list(statuses(offset + scale * rewards))[-1] == status


def test_merging_bounds_the_steps_and_keeps_their_means():
    rewards, older = np.random.default_rng(0).normal(size=6400), OlderSteps()
    for start in range(0, len(rewards), 640):
        steps = [
            {"step": at + 1, "steps": 1, "evaluations": 8 * (at + 1)}
            | {"expected_reward": rewards[at], "expected_reward_interval": 1.0}
            for at in range(start, start + 640)
        ]
        older = OlderSteps(merged(older.followed_by(steps)))
        assert len(older.steps) <= MOST_OLDER_STEPS
    columns = {name: [step[name] for step in older.steps] for name in older.steps[0]}
    assert columns["evaluations"] == list(range(64, 8 * 6401, 64))
    np.testing.assert_allclose(columns["expected_reward"], rewards.reshape(-1, 8).mean(1))
    np.testing.assert_allclose(columns["expected_reward_interval"], 8**-0.5)
