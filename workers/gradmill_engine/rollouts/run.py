"""One rollouts request, a chunk at a time."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradmill_engine.devices import to_device, to_host
from gradmill_engine.distributions import Distribution, open_distribution
from gradmill_engine.rollouts.advantages import Groups, gae_advantages, group_advantages
from gradmill_engine.schedule import BLOCK_ELEMENTS, blocks_that_fit
from gradmill_protocol.errors import InvalidRequest
from gradmill_protocol.tensors import Array
from gradmill_protocol.work import Rollouts, Steps


class RolloutsRun:
    """Call `advance` `steps` times, then take the one reply from `replies`."""

    def __init__(self, rollouts: Rollouts, device: torch.device) -> None:
        self._rollouts, self._device = rollouts, device
        self._chunks: list[slice] = []
        self._floats = rollouts.rewards.dtype
        self.steps = 1
        if (played := rollouts.steps) is not None:
            policy, self._floats = played.policy, played.policy.logits.dtype
            size = max(1, BLOCK_ELEMENTS * blocks_that_fit(device) // policy.layout.parameters)
            self._chunks = [slice(at, at + size) for at in range(0, policy.problems, size)]
            self.steps += len(self._chunks) * (1 if played.behavior_log_probs is None else 2)
        self._reply: dict[str, Any] = {}
        self._remaining = self._work()

    def advance(self) -> None:
        next(self._remaining)

    def replies(self) -> list[dict[str, Any]]:
        return [self._reply]

    def _work(self) -> Iterator[None]:
        played, log_ratios = self._rollouts.steps, None
        if played is not None and played.behavior_log_probs is not None:
            parts = []
            for distribution, actions, _ in self._each_chunk(played):
                parts.append(distribution.log_prob(actions)[:, 0])
                yield
            behavior = to_device(played.behavior_log_probs, self._device)
            log_ratios = torch.cat(parts).view(behavior.shape) - behavior
            log_ratios = self._without_padding(log_ratios).cumsum(1)
        advantages = self._find_advantages(log_ratios)
        yield
        if played is None:
            return
        policy, (episodes, steps, _) = played.policy, played.actions.shape
        weights = advantages.expand(episodes, steps) / (episodes * policy.temperature)
        weights = self._without_padding(weights).reshape(-1, 1)
        gradient = np.empty(policy.logits.shape, self._floats)
        for distribution, actions, chunk in self._each_chunk(played):
            gradient[chunk] = self._for_reply(distribution.weighted_score(actions, weights[chunk]))
            if chunk is self._chunks[-1]:
                leading = (episodes, steps) if played.timed else (episodes,)
                unpadded = policy.layout.from_engine(gradient)
                self._reply["gradient"] = unpadded.reshape(*leading, *policy.layout.shape)
            yield

    def _each_chunk(self, played: Steps) -> Iterator[tuple[Distribution, Tensor, slice]]:
        actions = played.actions.reshape(played.policy.problems, 1, -1)
        indices = played.policy.layout.distribution in ("categorical", "ranking")
        for chunk in self._chunks:
            taken = to_device(actions[chunk], self._device)
            distribution = open_distribution(played.policy, chunk, self._device)
            yield distribution, taken if indices else taken.double(), chunk

    def _find_advantages(self, log_ratios: Tensor | None) -> Tensor:
        rollouts, device = self._rollouts, self._device
        per_step = rollouts.rewards.ndim == 2
        rewards = to_device(rollouts.rewards, device).double().reshape(len(rollouts.rewards), -1)
        padding = self._padding(rewards) if per_step else None
        ratios = None if log_ratios is None else log_ratios[:, -rewards.shape[1] :].exp()
        epsilon = float(np.finfo(rollouts.rewards.dtype).eps)
        groups = Groups(to_device(rollouts.groups, device), int(rollouts.groups.max()) + 1, epsilon)
        if rollouts.values is not None:
            values = to_device(rollouts.values, device).double()
            advantages = gae_advantages(
                rewards, values, ratios, padding, rollouts.gamma, rollouts.gae_lambda
            )
        else:
            advantages = group_advantages(
                rollouts.baseline, rewards, ratios, groups, rollouts.gamma
            )
        count = rewards.numel()
        if padding is not None and rollouts.lengths is not None:
            advantages.masked_fill_(padding, 0.0)
            count = int(rollouts.lengths.sum())
        self._reply |= {
            "advantages": self._for_reply(advantages).reshape(rollouts.rewards.shape),
            "unbiased": rollouts.baseline in ("none", "rloo") and rollouts.gamma == 1,
            "diagnostics": _diagnose(rewards, advantages, count, groups, log_ratios),
        }
        return advantages

    def _padding(self, like: Tensor) -> Tensor | None:
        if self._rollouts.lengths is None:
            return None
        steps = torch.arange(like.shape[1], device=self._device)
        return steps >= to_device(self._rollouts.lengths, self._device)[:, None]

    def _without_padding(self, values: Tensor) -> Tensor:
        padding = self._padding(values)
        return values if padding is None else values.masked_fill(padding, 0.0)

    def _for_reply(self, values: Tensor) -> Array:
        array = to_host(values.float() if self._floats == np.float32 else values)
        if not np.isfinite(array).all():
            raise InvalidRequest(
                f"The advantages or the gradient are too large for {array.dtype.name}. Scale the "
                "rewards down, and check that `behavior_log_probs` belong to these actions.",
                code="overflow",
            )
        return array


def _diagnose(
    rewards: Tensor, advantages: Tensor, count: int, groups: Groups, log_ratios: Tensor | None
) -> dict[str, float | None]:
    returns = rewards.sum(1, keepdim=True)
    magnitudes = torch.linalg.vector_norm(rewards, 1, dim=1, keepdim=True)
    deviations = groups.deviation(groups.centre(returns), magnitudes)
    effective = float(len(rewards))
    if log_ratios is not None:
        effective = 1 / float(log_ratios[:, -1].softmax(0).square().sum())
    return {
        "return_variance": _variance(returns, len(returns)),
        "advantage_variance": _variance(advantages, count),
        "no_signal_share": float((deviations == 0).double().mean()),
        "effective_sample_size": effective,
    }


def _variance(padded: Tensor, count: int) -> float | None:
    """The sample variance of `count` values, which lie among zeros."""
    if count < 2:
        return None
    mean = float(padded.sum()) / count
    deviations = (padded - mean).flatten()
    squares = float(deviations @ deviations) - (padded.numel() - count) * mean * mean
    return max(squares, 0.0) / (count - 1) if math.isfinite(squares) else None
