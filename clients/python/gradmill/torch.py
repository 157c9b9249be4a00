"""The service's gradients inside torch's autograd.

    step = gradmill.torch.estimate(client, network(inputs), reward=score, batched=True)
    step.loss.backward()

With an `AsyncClient`, await the same calls.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, Unpack

import numpy as np
import torch

from gradmill import calls
from gradmill.documents import plain
from gradmill.errors import InvalidRequest
from gradmill.evaluating import Evaluation, TellFields, evaluate_rounds
from gradmill.fields import EstimateFields, PpoFields, RewardFunction, RolloutFields, Tensor
from gradmill.functions import count_terms, one_hot, widen_failed_rows
from gradmill.methods import Call
from gradmill.session import Session
from gradmill.state import Ask
from gradmill_protocol.catalog.estimators import ESTIMATOR_OPTIONS
from gradmill_protocol.wire.fields import canonical, parse_named
from gradmill_protocol.wire.replies import EstimateReply, PpoReply, RolloutsReply
from gradmill_protocol.wire.tensors import Array
from gradmill_protocol.work.layout import FAMILIES

__all__ = ["Objective", "estimate", "ppo", "rollouts"]

Reply = TypeVar("Reply")


@dataclass(frozen=True)
class Objective(Generic[Reply]):
    value: torch.Tensor
    """What is to be raised: a scalar, or one for each problem when `batched`."""
    reply: Reply

    @property
    def loss(self) -> torch.Tensor:
        """What an optimiser lowers: minus the mean of `value`."""
        return -self.value.mean()

    def __repr__(self) -> str:
        return f"Objective(loss={self.loss.item():.6g}, reply={self.reply!r})"


class _KnownGradient(torch.autograd.Function):
    """Unlike (logits * gradient).sum(), this stays finite where a logit is -inf."""

    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor, value: Any, gradient: Array) -> torch.Tensor:
        dtype = torch.promote_types(logits.dtype, torch.float32)
        ctx.save_for_backward(torch.from_numpy(gradient).to(logits.device, dtype, copy=True))
        return torch.from_numpy(np.array(value, np.float64)).to(logits.device, dtype)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        if torch.is_grad_enabled():
            raise RuntimeError("Gradmill estimates first derivatives only: drop create_graph.")
        (gradient,) = ctx.saved_tensors
        per_problem = upstream.reshape(upstream.shape + (1,) * (gradient.ndim - upstream.ndim))
        return per_problem * gradient, None, None


_attach: Callable[..., torch.Tensor] = _KnownGradient.apply


@Call
async def estimate(
    session: Session,
    logits: torch.Tensor,
    reward: RewardFunction | None = None,
    **fields: Unpack[EstimateFields],
) -> Objective[EstimateReply]:
    """The expected reward, as a tensor whose gradient is the service's estimate.

    `reward` gets tensors on the device of `logits`. Whatever else it computes with is trained
    too: its own parameters, or a term that it takes from `logits`. With `differentiable=True` it
    always gets points (categorical samples come one-hot), and autograd supplies their gradients.
    Without `seed=`, the seed comes from torch's generator, so `torch.manual_seed` repeats a run.
    """
    _require_tensor(logits)
    if fields.get("seed") is None:
        fields["seed"] = int(torch.randint(2**53, (), device="cpu"))
    if not callable(reward):
        _require_constants([reward, fields.get("table"), fields.get("factors")])
        reply = await calls.estimate(session, logits, reward, **fields)
        return Objective(_value_of(logits, reply), reply)
    reply, rounds = await evaluate_rounds(session, logits, reward, fields, _TorchEvaluation)
    value = _value_of(logits, reply)
    if (rewards := _trainable_rewards(rounds, value)) is not None:
        if rounds[0].ask.weights is None:
            raise InvalidRequest(
                "The reward has parameters of its own, which a deterministic study cannot train: "
                "it leaves known rows out, and their rewards would change. Leave study= out, or "
                "detach the rewards."
            )
        own = _through_rewards(rewards, rounds, reply, value.numel())
        # The value stays the reply's; only the gradient is added.
        value = value + (own - own.detach()).reshape(value.shape)
    return Objective(value, reply)


@Call
async def rollouts(
    session: Session, rewards: Tensor, *, logits: torch.Tensor, **fields: Unpack[RolloutFields]
) -> Objective[RolloutsReply]:
    """The episodes' mean return, as a tensor whose gradient is the policy gradient.

    Only `logits` gets a gradient: rewards and a critic's values count as constants.
    """
    _require_tensor(logits)
    reply = await calls.rollouts(session, rewards, logits=logits, **fields)
    # A NaN loss would make a training loop skip a step whose gradient is sound.
    value = reply.diagnostics.expected_return or 0.0
    return Objective(_attach(logits, value, reply.gradient), reply)


@Call
async def ppo(
    session: Session,
    logits: torch.Tensor,
    actions: Tensor,
    advantages: Tensor,
    **fields: Unpack[PpoFields],
) -> Objective[PpoReply]:
    """PPO's objective for one minibatch, with its entropy and KL terms.

    Only `logits` gets a gradient. Add the critic's loss to `loss` yourself.
    """
    _require_tensor(logits)
    reply = await calls.ppo(session, logits, actions, advantages, **fields)
    return Objective(_attach(logits, reply.objective, reply.gradient), reply)


def _value_of(logits: torch.Tensor, reply: EstimateReply) -> torch.Tensor:
    # vimco's gradient belongs to a bound, which it reports beside the expected reward.
    value = reply.diagnostics.details.get("objective", reply.expected_reward)
    return _attach(logits, value, reply.gradient)


def _through_rewards(
    rewards: torch.Tensor, rounds: list[Evaluation], reply: EstimateReply, count: int
) -> torch.Tensor:
    """Each problem's objective as a function of its rewards, with the rows held fixed."""
    ask, fields = rounds[0].ask, rounds[0].fields
    listed = np.concatenate([each.ask.problems for each in rounds])
    problems = torch.tensor(listed, dtype=torch.long, device=rewards.device)
    # After rounds or dropped rows, the reply's weights replace the ask's. A dropped row's is 0.
    weights = rewards.new_tensor(ask.weights if reply.weights is None else reply.weights)
    fill = plain(fields.get("on_missing"))
    rewards = rewards.masked_fill(rewards.isnan(), fill if isinstance(fill, int | float) else 0)
    if reply.estimator == "vimco":
        k = dict(parse_named(plain(fields["estimator"]), ESTIMATOR_OPTIONS, "estimator")[1])["k"]
        problems = problems[::k]
        bounds = rewards.reshape(-1, k).logsumexp(1) - math.log(k)
        terms = bounds * weights.reshape(-1, k).sum(1)
    else:
        terms = rewards * weights
    return rewards.new_zeros(count).index_add(0, problems, terms)


def _require_tensor(logits: object) -> None:
    if not (isinstance(logits, torch.Tensor) and logits.is_floating_point()):
        hint = "For a distribution object, send its parameters, and its name as `distribution`."
        raise InvalidRequest(f"gradmill.torch needs logits as a torch tensor of floats. {hint}")


def _require_constants(part: object) -> None:
    if isinstance(part, torch.Tensor) and part.requires_grad and torch.is_grad_enabled():
        raise InvalidRequest(
            "A table requires grad, but would get none. To train it, look it up in a reward= "
            "function; otherwise pass table.detach()."
        )
    if isinstance(part, Mapping):
        part = list(part.values())
    if isinstance(part, list | tuple) and not (part and isinstance(part[-1], int | float)):
        for item in part:
            _require_constants(item)


class _TorchEvaluation(Evaluation):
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


def _trainable_rewards(rounds: list[Evaluation], like: torch.Tensor) -> torch.Tensor | None:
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
