"""The service's gradients inside torch's autograd.

    step = gradmill.torch.estimate(client, network(inputs), reward=score, batched=True)
    step.loss.backward()

With an `AsyncClient`, await the same calls.
"""

from collections.abc import Awaitable
from typing import Any, Unpack, overload

import torch

from gradmill.client import AsyncClient, Client
from gradmill.fields import EstimateFields, PpoFields, RewardFunction, RolloutFields, Tensor
from gradmill.torch import objectives
from gradmill.torch.objectives import Objective
from gradmill_protocol.wire.replies import EstimateReply, PpoReply, RolloutsReply

__all__ = ["Objective", "estimate", "ppo", "rollouts"]


@overload
def estimate(
    client: Client,
    logits: torch.Tensor,
    reward: RewardFunction | None = None,
    **fields: Unpack[EstimateFields],
) -> Objective[EstimateReply]: ...
@overload
def estimate(
    client: AsyncClient,
    logits: torch.Tensor,
    reward: RewardFunction | None = None,
    **fields: Unpack[EstimateFields],
) -> Awaitable[Objective[EstimateReply]]: ...
def estimate(
    client: Client | AsyncClient,
    logits: torch.Tensor,
    reward: RewardFunction | None = None,
    **fields: Unpack[EstimateFields],
) -> Any:
    """The expected reward, as a tensor whose gradient is the service's estimate.

    `reward` gets tensors on the device of `logits`. Whatever else it computes with is trained
    too: its own parameters, or a term that it takes from `logits`. With `differentiable=True` it
    always gets points (categorical samples come one-hot), and autograd supplies their gradients.
    """
    return client.execute(objectives.expected_reward(client.session, logits, reward, fields))


@overload
def rollouts(
    client: Client, rewards: Tensor, *, logits: torch.Tensor, **fields: Unpack[RolloutFields]
) -> Objective[RolloutsReply]: ...
@overload
def rollouts(
    client: AsyncClient, rewards: Tensor, *, logits: torch.Tensor, **fields: Unpack[RolloutFields]
) -> Awaitable[Objective[RolloutsReply]]: ...
def rollouts(
    client: Client | AsyncClient,
    rewards: Tensor,
    *,
    logits: torch.Tensor,
    **fields: Unpack[RolloutFields],
) -> Any:
    """The episodes' mean return, as a tensor whose gradient is the policy gradient.

    Only `logits` gets a gradient: rewards and a critic's values count as constants.
    """
    return client.execute(objectives.mean_return(client.session, rewards, logits, fields))


@overload
def ppo(
    client: Client,
    logits: torch.Tensor,
    actions: Tensor,
    advantages: Tensor,
    **fields: Unpack[PpoFields],
) -> Objective[PpoReply]: ...
@overload
def ppo(
    client: AsyncClient,
    logits: torch.Tensor,
    actions: Tensor,
    advantages: Tensor,
    **fields: Unpack[PpoFields],
) -> Awaitable[Objective[PpoReply]]: ...
def ppo(
    client: Client | AsyncClient,
    logits: torch.Tensor,
    actions: Tensor,
    advantages: Tensor,
    **fields: Unpack[PpoFields],
) -> Any:
    """PPO's objective for one minibatch, with its entropy and KL terms.

    Only `logits` gets a gradient. Add the critic's loss to `loss` yourself.
    """
    flow = objectives.clipped_objective(client.session, logits, actions, advantages, fields)
    return client.execute(flow)
