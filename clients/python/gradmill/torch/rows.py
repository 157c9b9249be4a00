"""The rows of an ask as torch tensors, and a reward's gradients at them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from gradmill.errors import InvalidRequest
from gradmill.evaluating import Evaluation, TellFields
from gradmill.functions import count_terms, one_hot, widen_failed_rows
from gradmill.state import Ask
from gradmill.tensors import plain
from gradmill_protocol.wire.fields import canonical
from gradmill_protocol.work.families import FAMILIES


class TorchEvaluation(Evaluation):
    """For a function that takes tensors."""

    def arguments(self) -> tuple[torch.Tensor, ...]:
        if self.ask.points is not None:
            # Gradients at points are due even when the caller runs under no_grad.
            self.function = torch.enable_grad()(self.function)
        rows = _rows(self.ask, self.logits, self.fields)
        if not self.fields.get("batched"):
            return (rows,)
        return rows, torch.tensor(self.ask.problems, dtype=torch.long, device=rows.device)

    def read(self, result: Any, arguments: tuple[Any, ...]) -> TellFields:
        if self.ask.points is not None:
            result = result, _point_gradients(result, arguments[0])
        return super().read(result, arguments)


def _rows(ask: Ask, logits: torch.Tensor, fields: Mapping[str, Any]) -> torch.Tensor:
    """Indices are int64 and the rest floats, as in torch.distributions."""
    # In 16 bits, points and large counts would be rounded to other rows.
    dtype, device = torch.promote_types(logits.dtype, torch.float32), logits.device
    if ask.points is not None:
        return torch.tensor(ask.points, dtype=dtype, device=device, requires_grad=True)
    named = plain(fields.get("distribution")) or "categorical"
    family = FAMILIES[str(canonical(named["name"] if isinstance(named, dict) else named))]
    if fields.get("differentiable") and family.has_category_axis:
        points = one_hot(ask, logits.shape[-1], plain(fields.get("sizes")))
        return torch.tensor(points, dtype=dtype, device=device)
    return torch.tensor(ask.samples, dtype=torch.long if family.is_index else dtype, device=device)


def _point_gradients(rewards: Any, points: torch.Tensor) -> torch.Tensor:
    """One backward pass serves all rows, since each reward depends on its own row alone."""
    outputs = list(rewards) if isinstance(rewards, list | tuple) else [rewards]
    gradients = None
    if outputs and all(torch.is_tensor(part) and part.requires_grad for part in outputs):
        ones = [torch.ones_like(part) for part in outputs]
        (gradients,) = torch.autograd.grad(
            outputs, points, ones, retain_graph=True, allow_unused=True
        )
    if gradients is None:
        raise InvalidRequest(
            "This estimator needs reward gradients, but autograd finds no path from the points to "
            "the rewards. Return only the rewards, computed with torch outside inference_mode."
        )
    return gradients


def trainable_rewards(rounds: list[Evaluation], like: torch.Tensor) -> torch.Tensor | None:
    """All rounds' rewards with their graphs, NaN where there is none. None without any graph."""
    if not any(_has_graph(result) for each in rounds for _, result in each.results):
        return None
    return torch.cat([_rewards_of(each, like) for each in rounds])


def _rewards_of(evaluation: Evaluation, like: torch.Tensor) -> torch.Tensor:
    rewards = like.new_full((len(evaluation.ask.problems),), torch.nan)
    if not (results := evaluation.results):
        return rewards
    # A row's columns are the terms of a sum, or else the examples of a minibatch.
    total = torch.sum if count_terms(evaluation.fields) else torch.mean
    parts = [total(_as_tensor(got, like).reshape(len(rows), -1), 1) for rows, got in results]
    rows = torch.as_tensor(np.concatenate([rows for rows, _ in results]), device=like.device)
    return rewards.index_copy(0, rows, torch.cat(parts))


def _has_graph(result: Any) -> bool:
    if isinstance(result, list | tuple):
        return any(map(_has_graph, result))
    return torch.is_tensor(result) and result.requires_grad


def _as_tensor(result: Any, like: torch.Tensor) -> torch.Tensor:
    if isinstance(result, list | tuple):
        return torch.stack([_as_tensor(item, like).squeeze() for item in widen_failed_rows(result)])
    return torch.as_tensor(torch.nan if result is None else result).to(like)
