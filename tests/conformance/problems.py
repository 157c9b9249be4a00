"""Small problems whose gradients are enumerated with autograd, sharing no code with the engine."""

import itertools
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch

_rng = np.random.default_rng(20)


@dataclass
class TableProblem:
    """Categorical or Bernoulli variables with a joint payoff table."""

    name: str
    distribution: str
    logits: np.ndarray
    table: np.ndarray
    fields: dict = field(default_factory=dict)

    def request(self, copies=None, **fields):
        """Without a reward. `copies` makes it a batch of that many independent repeats."""
        request = {"logits": self.logits, "distribution": self.distribution, **self.fields}
        if copies is not None:
            request = {key: _repeat(value, copies) for key, value in request.items()}
        return request | {"batched": copies is not None} | fields

    def with_table(self, copies=None, **fields):
        table = self.table if copies is None else _repeat(self.table, copies)
        return self.request(copies, reward={"table": table, "joint": True}, **fields)

    def with_function(self, copies=None, deterministic=True, **fields):
        reward = {"deterministic": deterministic, "differentiable": True}
        return self.request(copies, reward=reward, **fields)

    def answer(self, question):
        """What a callback would say: a look-up, or the multilinear extension at points."""
        if question.points is None:
            samples = question.samples.reshape(len(question.samples), -1)
            return self.table[tuple(samples.T)]
        points = torch.tensor(question.points, dtype=torch.float64, requires_grad=True)
        rewards = self.extension(points)
        return rewards.detach().numpy(), torch.autograd.grad(rewards.sum(), points)[0].numpy()

    def split(self, values):
        """Rows shaped like the logits, as one [N, size] tensor for each variable."""
        if self.distribution == "bernoulli":
            return [torch.stack([1 - v, v], -1) for v in values.reshape(len(values), -1).T]
        return values.reshape(len(values), -1).split(self.table.shape, 1)

    def extension(self, points):
        letters = "abcdefgh"[: self.table.ndim]
        formula = f"{letters},{','.join('n' + letter for letter in letters)}->n"
        return torch.einsum(formula, torch.tensor(self.table), *self.split(points))

    def probabilities(self, logits):
        """Each variable's probabilities, from a torch tensor of logits."""
        logits = logits / self.fields.get("temperature", 1)
        if self.distribution == "bernoulli":
            return [torch.stack([(-v).sigmoid(), v.sigmoid()]) for v in logits.flatten()]
        if "action_mask" in self.fields:
            logits = logits.masked_fill(~torch.tensor(self.fields["action_mask"]), -torch.inf)
        return [part.softmax(0) for part in logits.flatten().split(self.table.shape)]

    @cached_property
    def _enumerated(self):
        logits = torch.tensor(self.logits, requires_grad=True)
        probs = self.probabilities(logits)
        value = sum(
            self.table[outcome]
            * torch.stack([p[k] for p, k in zip(probs, outcome, strict=True)]).prod()
            for outcome in itertools.product(*map(range, self.table.shape))
        )
        return value.item(), torch.autograd.grad(value, logits)[0].numpy()

    @property
    def value(self):
        return self._enumerated[0]

    @property
    def gradient(self):
        return self._enumerated[1]


def _repeat(value, copies):
    return np.repeat(value[None], copies, 0) if isinstance(value, np.ndarray) else value


def _table(*sizes):
    """Main effects and interactions of a similar size, around a mean that is not 0."""
    effects = sum(
        _rng.normal(size=[size if other == axis else 1 for other in range(len(sizes))])
        for axis, size in enumerate(sizes)
    )
    return 1.5 + 0.6 * effects + _rng.normal(size=sizes)


PROBLEMS = [
    TableProblem("grid", "categorical", 0.7 * _rng.normal(size=(4, 3)), _table(3, 3, 3, 3)),
    TableProblem(
        "ragged",
        "categorical",
        _rng.normal(size=13),
        _table(4, 2, 5, 2),
        {"sizes": [4, 2, 5, 2], "temperature": 1.6, "action_mask": ~np.isin(np.arange(13), [0, 8])},
    ),
    TableProblem("single", "categorical", 0.5 * _rng.normal(size=70), _table(70)),
    TableProblem(
        "bits", "bernoulli", _rng.normal(size=(7,)), _table(*[2] * 7), {"temperature": 1.3}
    ),
]
