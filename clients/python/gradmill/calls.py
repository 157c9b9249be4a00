"""The calls that answer while the caller waits. Each becomes a method of both clients."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Unpack

from gradmill.documents import sampling_document
from gradmill.evaluating import Evaluation, evaluate_rounds
from gradmill.fields import (
    CompareFields,
    EstimateFields,
    PpoFields,
    RewardFunction,
    RolloutFields,
    Tensor,
)
from gradmill.session import Session, path_of
from gradmill.state import advance
from gradmill_protocol.wire.replies import (
    CompareReply,
    EstimateReply,
    EstimatorInfo,
    EstimatorsReply,
    PpoReply,
    RolloutsReply,
    RunSummary,
)
from gradmill_protocol.wire.run_replies import RunReply, RunStep
from gradmill_protocol.wire.tensors import unpack_reply_tensor

if TYPE_CHECKING:
    from gradmill_protocol.wire.study_replies import StudySummary


async def estimate(
    session: Session,
    logits: Tensor,
    reward: RewardFunction | Mapping[str, Any] | None = None,
    **fields: Unpack[EstimateFields],
) -> EstimateReply:
    """Estimate d E[reward] / d logits, the direction that raises the reward.

    Give one of `table=`, `factors=`, `url=` and `reward=`, a local function. It gets all rows at
    once, as `reward(samples)` or, when `batched`, `reward(samples, problems)`. With
    `differentiable=True` it gets points, and returns `(rewards, gradients)`. With
    `executor=` it gets `max_rows` rows at a time (one by default), in tasks of that executor.
    With `precision=` it is called once for each round. With `seeded=True` it also gets `seeds=`,
    one for each row. With `terms=` it returns `[rows, terms]`.
    """
    if callable(reward):
        return (await evaluate_rounds(session, logits, reward, fields, Evaluation))[0]
    document = {"diagnostics": "compact"} | sampling_document(logits, reward, fields)
    reply = await session.post("/v1/estimate", document, EstimateReply.model_validate)
    if document["diagnostics"] == "summary":
        reply.diagnostics.stderr = reply.diagnostics.interval = None
    return advance(fields.get("state"), reply)


async def rollouts(
    session: Session, rewards: Tensor, *, logits: Tensor = None, **fields: Unpack[RolloutFields]
) -> RolloutsReply:
    """Get advantages for episodes already played and, with `logits` and `actions`, a gradient."""
    document = {"rewards": rewards, "logits": logits, **fields}
    return await session.post("/v1/rollouts", document, RolloutsReply.model_validate)


async def ppo(
    session: Session,
    logits: Tensor,
    actions: Tensor,
    advantages: Tensor,
    **fields: Unpack[PpoFields],
) -> PpoReply:
    """Get PPO's clipped objective for a minibatch of steps, and the gradient that raises it."""
    document = {"logits": logits, "actions": actions, "advantages": advantages, **fields}
    return await session.post("/v1/ppo", document, PpoReply.model_validate)


async def compare(
    session: Session,
    logits: Tensor,
    reward: Mapping[str, Any] | None = None,
    **fields: Unpack[CompareFields],
) -> CompareReply:
    """Rank estimators on one request, at equal `samples`. A callback is called for each repeat."""
    document = sampling_document(logits, reward, fields)
    return await session.post("/v1/compare", document, CompareReply.model_validate)


async def studies(session: Session, *, limit: int | None = None) -> "list[StudySummary]":
    """List this key's studies, newest first."""
    from gradmill_protocol.wire.study_replies import StudySummary

    return await session.list_all("/v1/studies", StudySummary, limit)


async def runs(session: Session, *, limit: int | None = None) -> list[RunSummary]:
    """This key's training runs, newest first: all, or the first `limit`."""
    return await session.list_all("/v1/runs", RunSummary, limit)


async def run(session: Session, name: str) -> RunReply:
    """A run's summary, and with terms the scopes that it has learned."""
    return await session.fetch("GET", path_of("/v1/runs", name), RunReply.model_validate)


async def run_steps(session: Session, name: str) -> list[RunStep]:
    """A run's figures, oldest first. Old steps are merged."""
    return await session.list_all(f"{path_of('/v1/runs', name)}/steps", RunStep, None)


async def delete_run(session: Session, name: str) -> None:
    """Delete a run with its steps and its state, for good."""
    return await session.fetch("DELETE", path_of("/v1/runs", name), lambda _: None)


async def estimators(session: Session) -> list[EstimatorInfo]:
    """List the server's estimators."""
    reply = await session.fetch("GET", "/v1/estimators", EstimatorsReply.model_validate)
    return reply.estimators


async def callback_secret(session: Session) -> str:
    """The secret that signs this key's callbacks, for `serve_reward`."""
    return await session.fetch("GET", "/v1/callback-secret", lambda reply: str(reply["secret"]))


async def ready(session: Session) -> bool:
    """Whether a request would be served now. It neither raises nor retries."""
    return await session.attempt("GET", "/health/ready")


async def send(session: Session, path: str, document: Any) -> dict[str, Any]:
    """Post a ready-made request document. The reply is plain data holding numpy arrays."""
    return dict(await session.post(path, document, _unpack_all))


def _unpack_all(part: Any) -> Any:
    if isinstance(part, list):
        return [_unpack_all(item) for item in part]
    if not isinstance(part, dict):
        return part
    if isinstance(part.get("data"), bytes):
        return unpack_reply_tensor(part)
    return {name: _unpack_all(value) for name, value in part.items()}
