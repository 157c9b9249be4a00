"""One rollouts request, a chunk at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradmill_engine.backend.devices import to_device, to_host
from gradmill_engine.distributions import Distribution, open_distribution
from gradmill_engine.rollouts.sweep import Sweep
from gradmill_engine.runs.schedule import BLOCK_ELEMENTS, blocks_that_fit
from gradmill_protocol.wire.errors import InvalidRequest
from gradmill_protocol.wire.tensors import Array
from gradmill_protocol.work.rollouts import Rollouts, Steps


class RolloutsRun:
    """Call `advance` `steps` times, then take the one reply from `replies`."""

    def __init__(self, rollouts: Rollouts, device: torch.device) -> None:
        self._rollouts, self._device = rollouts, device
        self._chunks: list[slice] = []
        self._floats = rollouts.rewards.dtype
        elements, passes = BLOCK_ELEMENTS * blocks_that_fit(device), 1
        if (played := rollouts.steps) is not None:
            policy, self._floats = played.policy, played.policy.logits.dtype
            size = max(1, elements // policy.layout.parameters)
            self._chunks = [slice(at, at + size) for at in range(0, policy.problems, size)]
            passes += played.behavior_log_probs is not None
        floats = torch.float32 if self._floats == np.float32 else torch.float64
        # A span is held in several temporaries at once.
        self._sweep = Sweep(rollouts, floats, elements // 4, device)
        self.steps = len(self._sweep.spans) + passes * len(self._chunks)
        self._reply: dict[str, Any] = {}
        self._remaining = self._work()

    def advance(self) -> None:
        next(self._remaining)

    def replies(self) -> list[dict[str, Any]]:
        return [self._reply]

    def _work(self) -> Iterator[None]:
        rollouts, sweep = self._rollouts, self._sweep
        played, log_ratios = rollouts.steps, None
        if played is not None and played.behavior_log_probs is not None:
            parts = []
            for distribution, actions, _ in self._each_chunk(played):
                parts.append(distribution.log_prob(actions)[:, 0])
                yield
            behavior = to_device(played.behavior_log_probs, self._device)
            log_ratios = torch.cat(parts).view(behavior.shape) - behavior
            log_ratios = self._without_padding(log_ratios).cumsum(1)
            # One reward for an episode is weighted by the ratios of all its steps.
            log_ratios = log_ratios[:, -sweep.advantages.shape[1] :]
        for span in sweep.spans:
            sweep.fill(span, log_ratios)
            if span.start == 0:
                self._reply |= {
                    "advantages": self._for_reply(sweep.advantages).reshape(rollouts.rewards.shape),
                    "unbiased": rollouts.baseline in ("none", "rloo") and rollouts.gamma == 1,
                    "diagnostics": sweep.diagnostics(log_ratios),
                }
            yield
        if played is None:
            return
        policy, (episodes, steps, _) = played.policy, played.actions.shape
        weights = sweep.advantages.double().expand(episodes, steps) / (
            episodes * policy.temperature
        )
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

    def _without_padding(self, values: Tensor) -> Tensor:
        if self._rollouts.lengths is None:
            return values
        steps = torch.arange(values.shape[1], device=self._device)
        lengths = to_device(self._rollouts.lengths, self._device)
        return values.masked_fill(steps >= lengths[:, None], 0.0)

    def _for_reply(self, values: Tensor) -> Array:
        array = to_host(values.float() if self._floats == np.float32 else values)
        if not np.isfinite(array).all():
            raise InvalidRequest(
                f"The advantages or the gradient are too large for {array.dtype.name}. Scale the "
                "rewards down, and check that `behavior_log_probs` belong to these actions.",
                code="overflow",
            )
        return array
