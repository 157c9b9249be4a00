"""The shapes that are timed, and what a user would write instead of calling the service."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from gradmill_protocol.validation import read_estimate
from gradmill_protocol.wire.encoding import MSGPACK, decode, encode
from gradmill_protocol.wire.limits import Limits
from gradmill_protocol.work.estimates import Estimate


@dataclass(frozen=True)
class Shape:
    """`categories` is None for Bernoulli variables."""

    problems: int
    variables: int
    categories: int | None
    samples: int

    @cached_property
    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """float32 logits, and a table in which each variable earns its own entry."""
        rng = np.random.default_rng(0)
        table = (self.problems, self.variables, self.categories or 2)
        logits = table if self.categories else table[:2]
        return rng.standard_normal(logits, np.float32), rng.standard_normal(table, np.float32)

    def request(self, **fields: Any) -> dict[str, Any]:
        logits, table = self.arrays
        return {
            "logits": logits,
            "distribution": "categorical" if self.categories else "bernoulli",
            "batched": True,
            "reward": {"table": table},
            "estimator": "rloo",
            "samples": self.samples,
            "diagnostics": "summary",
        } | fields

    def estimate(self, **fields: Any) -> Estimate:
        return read_estimate(decode(encode(self.request(**fields), MSGPACK), MSGPACK), Limits())


SHAPES = {
    "small": Shape(1, 1, 10, 64),
    "wide": Shape(64, 1, 1000, 64),
    "multi": Shape(32, 20, 10, 64),
    "bits": Shape(32, 200, None, 64),
    "vocabulary": Shape(8, 1, 150_000, 8),
    "large": Shape(4096, 32, 256, 1024),
}


def policy_of(logits: torch.Tensor) -> torch.distributions.Distribution:
    kind = torch.distributions.Categorical if logits.ndim == 3 else torch.distributions.Bernoulli
    return kind(logits=logits)


def look_up(table: torch.Tensor, draws: torch.Tensor) -> torch.Tensor:
    entries = table.expand(len(draws), *table.shape).gather(-1, draws.long()[..., None])
    return entries.sum((2, 3))


def autograd_rloo(logits: torch.Tensor, table: torch.Tensor, samples: int) -> torch.Tensor:
    """The baseline. It gives no variance, and samples in float32."""
    logits = logits.detach().requires_grad_()
    policy = policy_of(logits)
    draws = policy.sample((samples,))
    rewards = look_up(table, draws)
    advantages = (rewards - rewards.mean(0)) / (samples - 1)
    (advantages * policy.log_prob(draws).sum(-1)).sum().backward()
    assert logits.grad is not None
    return logits.grad
