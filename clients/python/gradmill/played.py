"""The calls for steps that the caller has already played."""

from typing import Unpack

from gradmill.fields import PpoFields, RolloutFields, Tensor
from gradmill.flows import Flow
from gradmill.session import Session
from gradmill_protocol.wire.replies import PpoReply, RolloutsReply


def rollouts(
    session: Session, rewards: Tensor, *, logits: Tensor = None, **fields: Unpack[RolloutFields]
) -> Flow[RolloutsReply]:
    """Get advantages for episodes already played and, with `logits` and `actions`, a gradient."""
    document = {"rewards": rewards, "logits": logits, **fields}
    return session.post("/v1/rollouts", document, RolloutsReply.model_validate)


def ppo(
    session: Session,
    logits: Tensor,
    actions: Tensor,
    advantages: Tensor,
    **fields: Unpack[PpoFields],
) -> Flow[PpoReply]:
    """Get PPO's clipped objective for a minibatch of steps, and the gradient that raises it."""
    document = {"logits": logits, "actions": actions, "advantages": advantages, **fields}
    return session.post("/v1/ppo", document, PpoReply.model_validate)
