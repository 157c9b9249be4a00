import itertools
import math

import numpy as np
import pytest
import torch

from gradmill_engine.rollouts.scan import discounted_sums
from gradmill_protocol.wire.errors import InvalidRequest
from tests.support.rollouts import in_pieces_of, rollouts


def to_go(rewards, discount):
    return np.array(
        [
            [sum(discount**lag * r for lag, r in enumerate(row[t:])) for t in range(len(row))]
            for row in rewards
        ]
    )


def reference_advantages(baseline, rewards, lengths, groups, gamma, values):
    live = np.arange(rewards.shape[1]) < lengths[:, None]
    if baseline == "gae":
        errors = rewards + gamma * values[:, 1:] - values[:, :-1]
        return to_go(errors * live, gamma * 0.9)
    returns = to_go(rewards * live, gamma)
    if baseline == "rloo":
        returns = np.where(live, returns, rewards[np.arange(len(rewards)), lengths - 1, None])
    advantages = returns.copy()
    for episode, group in enumerate(groups):
        peers = returns[groups == group]
        if baseline == "rloo":
            advantages[episode] -= (peers.sum(0) - returns[episode]) / (len(peers) - 1)
        elif baseline == "grpo":
            advantages[episode] = (returns[episode, 0] - peers[:, 0].mean()) / peers[:, 0].std(
                ddof=1
            )
    return advantages * live


@pytest.mark.parametrize("gamma", [1, 0.9])
@pytest.mark.parametrize("baseline", ["none", "rloo", "grpo", "gae"])
def test_gradient_matches_autograd(baseline, gamma, monkeypatch):
    in_pieces_of(25, monkeypatch)
    rng = np.random.default_rng(0)
    rewards, logits = rng.normal(size=(6, 40)), rng.normal(size=(6, 40, 5))
    values, lengths = rng.normal(size=(6, 41)), np.array([40, 3, 17, 1, 35, 40])
    groups = np.array([7, 2, 7, 2, 2, 7])
    actions = np.stack([rng.integers(2, size=(6, 40)), rng.integers(2, size=(6, 40)) * 2], -1)
    mask = np.broadcast_to(np.arange(5) != 3, logits.shape)
    advantages = reference_advantages(baseline, rewards, lengths, groups, gamma, values)
    leaf = torch.tensor(logits, requires_grad=True)
    parts = (leaf / 0.7).masked_fill(~torch.tensor(mask), -torch.inf).split([2, 3], -1)
    log_probs = sum(
        torch.distributions.Categorical(logits=part).log_prob(torch.tensor(actions[..., index]))
        for index, part in enumerate(parts)
    )
    ((torch.tensor(advantages) * log_probs).sum() / 6).backward()

    padding = np.arange(40) >= lengths[:, None]
    rewards[padding], logits[padding], actions[padding] = np.nan, np.nan, -100
    values[:, 1:][padding] = np.nan
    reply = rollouts(
        rewards=rewards,
        lengths=lengths,
        groups=groups,
        gamma=gamma,
        baseline={"name": "gae", "values": values, "lambda": 0.9}
        if baseline == "gae"
        else baseline,
        logits=logits,
        actions=actions,
        sizes=[2, 3],
        action_mask=mask & ~padding[..., None],
        temperature=0.7,
    )
    np.testing.assert_allclose(reply["advantages"], advantages, atol=1e-12)
    np.testing.assert_allclose(reply["gradient"], leaf.grad, atol=1e-12)
    assert reply["unbiased"] == (gamma == 1 and baseline in ("none", "rloo"))
    diagnostics = reply["diagnostics"]
    assert diagnostics["advantage_variance"] == pytest.approx(advantages[~padding].var(ddof=1))
    assert diagnostics["return_variance"] == pytest.approx(np.nansum(rewards, 1).var(ddof=1))


# Action 0 at the start ends the game. Actions 1 and 2 each lead to a state with its own logits.
PATHS = [(0,), *itertools.product((1, 2), range(3))]
PAYOFFS = np.random.default_rng(1).normal(2, 1, size=(3, 3))


def path_log_probs(logits, path):
    return torch.stack(
        [logits[s].log_softmax(0)[a] for s, a in zip((0, path[0]), path, strict=False)]
    )


def path_rewards(path):
    return [PAYOFFS[s, a] for s, a in zip((0, path[0]), path, strict=False)]


def padded(values):
    return [*map(float, values), None][:2]


@pytest.mark.parametrize("per_step", [True, False])
@pytest.mark.parametrize("logged", [False, True])
@pytest.mark.parametrize("baseline", ["none", "rloo"])
def test_unbiased_on_an_enumerated_game_of_unequal_lengths(baseline, logged, per_step, monkeypatch):
    in_pieces_of(1, monkeypatch)
    rng = np.random.default_rng(2)
    logits = torch.tensor(rng.normal(size=(3, 3)), requires_grad=True)
    behavior = torch.tensor(rng.normal(size=(3, 3))) if logged else logits.detach()
    sum(path_log_probs(logits, p).sum().exp() * sum(path_rewards(p)) for p in PATHS).backward()

    mean = np.zeros((3, 3))
    for paths in itertools.product(PATHS, repeat=2):
        states = np.array([(0, path[0]) for path in paths])
        log_probs = [path_log_probs(behavior, path) for path in paths]
        rewards = [path_rewards(path) for path in paths]
        reply = rollouts(
            rewards=[padded(r) if per_step else float(sum(r)) for r in rewards],
            lengths=[len(path) for path in paths],
            baseline=baseline,
            logits=logits.detach().numpy()[states],
            actions=[padded(path) for path in paths],
            behavior_log_probs=[padded(each) for each in log_probs] if logged else None,
        )
        np.add.at(mean, states, reply["gradient"] * float(torch.cat(log_probs).sum().exp()))
    np.testing.assert_allclose(mean, logits.grad, atol=1e-12)


@pytest.mark.parametrize(("size", "k"), [(2, 1), (3, 2), (5, 2), (5, 4)])
def test_best_of_k_summed_over_every_group_is_the_exact_gradient(size, k):
    logits = torch.tensor([0.3, -0.5, 0.9, 0.0], dtype=torch.float64, requires_grad=True)
    payoffs, probs = np.array([1.0, 4.0, -2.0, 1.0]), logits.softmax(0)
    tries = np.array(list(itertools.product(range(4), repeat=k)))
    (probs[torch.tensor(tries)].prod(1) @ torch.tensor(payoffs[tries].max(1))).backward()

    groups = np.array(list(itertools.product(range(4), repeat=size)))
    # Episodes of one group do not lie side by side.
    actions = groups.T.ravel()
    reply = rollouts(
        rewards=payoffs[actions],
        groups=np.tile(np.arange(len(groups)), size),
        baseline={"name": "best_of_k", "k": k},
        logits=np.tile(logits.detach().numpy(), (len(actions), 1)),
        actions=actions,
    )
    of_groups = reply["gradient"].reshape(size, -1, 4).sum(0) * len(groups)
    chances = probs.detach().numpy()[groups].prod(1)
    np.testing.assert_allclose(chances @ of_groups, logits.grad, atol=1e-12)


def test_best_of_k_leaves_one_out_in_groups_of_any_size_and_scale():
    def mean_best(returns):
        return np.mean([max(subset) for subset in itertools.combinations(returns, 3)])

    rng = np.random.default_rng(4)
    groups = rng.permutation(np.repeat([0, 1, 2], [4, 9, 6]))
    returns = rng.normal(size=19) * np.array([1e30, 1, 1e-3])[groups]
    reply = rollouts(rewards=returns, groups=groups, baseline={"name": "best_of_k", "k": 3})
    for episode, advantage in enumerate(reply["advantages"]):
        peers = groups == groups[episode]
        others = returns[peers & (np.arange(19) != episode)]
        expected = peers.sum() * (mean_best(returns[peers]) - mean_best(others))
        assert advantage == pytest.approx(expected, rel=1e-10)


def test_pass_at_k_in_a_group_too_large_to_list_its_subsets():
    size, k, solved = 50_000, 1000, 20
    rewards, baseline = np.arange(size) < solved, {"name": "best_of_k", "k": k}
    advantages = rollouts(rewards=rewards, groups=[0] * size, baseline=baseline)["advantages"]

    def failing(episodes, wrong):
        return math.comb(wrong, k) / math.comb(episodes, k)

    whole = failing(size, size - solved)
    expected = [size * (failing(size - 1, size - solved - wrong) - whole) for wrong in (0, 1)]
    np.testing.assert_allclose(advantages[[0, -1]], expected, rtol=1e-8)


def test_effective_sample_size_counts_the_weights():
    reply = rollouts(
        rewards=[1, 0],
        logits=[[0, 0], [0, 0]],
        actions=[0, 1],
        behavior_log_probs=np.log([0.5, 0.125]),
    )
    assert reply["diagnostics"]["effective_sample_size"] == pytest.approx(25 / 17)


@pytest.mark.parametrize("discount", [0, 0.5, 0.999, 1])
@pytest.mark.parametrize("steps", [1, 16, 17, 32, 33, 1100])
def test_discounted_sums(steps, discount):
    values = np.random.default_rng(3).normal(size=(2, steps))
    expected = values.copy()
    for step in reversed(range(steps - 1)):
        expected[:, step] += discount * expected[:, step + 1]
    np.testing.assert_allclose(discounted_sums(values, discount), expected, atol=1e-11)


@pytest.mark.parametrize("rewards", [[0.35] * 8, np.full(8, 0.35, np.float32)])
def test_equal_rewards_carry_no_signal(rewards):
    reply = rollouts(rewards=rewards, groups=["a"] * 8, baseline="GRPO")
    assert reply["advantages"].tolist() == [0] * 8
    assert reply["diagnostics"]["no_signal_share"] == 1


def test_grpo_does_not_blow_up_rounding():
    reply = rollouts(rewards=[[0.1, 0.2], [0.3, 0.0]], groups=[0, 0], baseline="grpo")
    assert not reply["advantages"].any()


@pytest.mark.parametrize(
    ("baseline", "won", "lost"), [("rloo", 0.7143, -0.4286), ("grpo", 1.2076, -0.7246)]
)
def test_three_wins_in_eight(baseline, won, lost):
    reply = rollouts(rewards=[1] * 3 + [0] * 5, groups=[0] * 8, baseline=baseline)
    np.testing.assert_allclose(reply["advantages"], [won] * 3 + [lost] * 5, atol=5e-5)
    assert reply["diagnostics"]["no_signal_share"] == 0


def test_a_reward_credits_only_the_steps_before_it():
    reply = rollouts(rewards=[[1, 0]], logits=[[[0, 0], [0, 0]]], actions=[[0, 1]], baseline="none")
    assert reply["gradient"].tolist() == [[[0.5, -0.5], [0, 0]]]


PLAYED = {"rewards": [1, 0], "logits": [[0, 0], [0, 0]], "actions": [0, 1]}


@pytest.mark.parametrize(
    ("request_", "words"),
    [
        ({"rewards": [1, 2, 3], "groups": ["a", "lone", "a"]}, "'lone' has one episode"),
        ({"rewards": [1]}, "has one episode"),
        ({"rewards": [1, None, 0]}, "episode 1"),
        ({"rewards": [[1, 2], [3]]}, "episode 1.*`lengths`"),
        ({"rewards": [[1, 2], [3, None]], "lengths": [2, 2]}, "episode 1"),
        ({"rewards": [[1, 2], [3, 4]], "lengths": [2, 3]}, "episode 1.*is 3.*only 2"),
        ({"rewards": [[1, 2], [3, 4]], "lengths": [-1, 2]}, "episode 0"),
        ({"rewards": [[1, 2], [3, 4]], "lengths": [2]}, "one for each episode"),
        ({"rewards": [1, 2], "baseline": "grpo"}, "needs `groups`"),
        ({"rewards": [[1]], "baseline": {"name": "gae", "values": [[1]]}}, "bootstrap"),
        ({"rewards": [1, 2], "actions": [0, 1]}, "both `logits` and `actions`"),
        (PLAYED | {"actions": [0, 2]}, "episode 1.*out of range"),
        (PLAYED | {"actions": [0.5, 1]}, "episode 0.*whole number"),
        (PLAYED | {"action_mask": [[1, 1], [1, 0]]}, "episode 1.*masked"),
        (PLAYED | {"logits": [[0, 0], [0, -1e9]]}, "episode 1.*masked"),
        (PLAYED | {"logits": [[0, 0]]}, "must begin with the episodes"),
        (PLAYED | {"behavior_log_probs": [0.5, 0.5]}, "episode 0, .* is above 0"),
        (PLAYED | {"behavior_log_probs": [-1, -1e4]}, "too large"),
    ],
)
def test_refusals_name_the_place(request_, words):
    with pytest.raises(InvalidRequest, match=words):
        rollouts(**request_)


def test_grpo_does_not_blow_up_the_rounding_of_float32_rewards():
    rewards = np.array([[0.1, 0.2], [0.3, 0.0], [0.15, 0.15]], np.float32)
    reply = rollouts(rewards=rewards, baseline="grpo", groups=[0] * 3)
    assert not reply["advantages"][:, 0].any()
    assert reply["diagnostics"]["no_signal_share"] == 1
    offset = rollouts(rewards=np.float32([1e6, 1e6 + 1]), baseline="grpo", groups=[0, 0])
    np.testing.assert_allclose(offset["advantages"], [-(0.5**0.5), 0.5**0.5], rtol=1e-6)


@pytest.mark.parametrize("padding", [None, -1])
def test_the_padding_of_a_mask_changes_nothing(padding):
    request = {"rewards": [1, 0], "lengths": [1, 2], "logits": np.zeros((2, 2, 2))}
    request["actions"] = [[0, 0], [1, 1]]
    whole = [True, True]
    reply = rollouts(**request, action_mask=[[whole, [padding] * 2], [whole, whole]])
    np.testing.assert_array_equal(reply["gradient"], rollouts(**request)["gradient"])
    with pytest.raises(InvalidRequest, match=r"action_mask\[1\]\[1\]\[0\]"):
        rollouts(**request, action_mask=[[whole, whole], [whole, [padding] * 2]])
