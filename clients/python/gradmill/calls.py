"""The calls that answer while the caller waits. Each becomes a method of both clients."""

from collections.abc import Mapping
from typing import Any, Unpack

import httpx
import numpy as np

from gradmill.documents import sampling_document
from gradmill.errors import GradmillError, InvalidRequest
from gradmill.fields import (
    AskFields,
    CompareFields,
    EstimateFields,
    RewardFunction,
    RolloutFields,
    Tensor,
)
from gradmill.flows import Evaluate, Flow
from gradmill.functions import answer_from, arguments_for
from gradmill.session import Session
from gradmill.state import Ask, advance, follow, state_of
from gradmill_protocol.requests.estimates import Reward, RewardTraits
from gradmill_protocol.wire.replies import (
    CompareReply,
    EstimateReply,
    EstimatorInfo,
    EstimatorsReply,
    RolloutsReply,
)
from gradmill_protocol.wire.tensors import PACKED_DTYPES

_NOT_FOR_FUNCTIONS = Reward.model_fields.keys() - RewardTraits.model_fields.keys()


def estimate(
    session: Session,
    logits: Tensor,
    reward: RewardFunction | Mapping[str, Any] | None = None,
    **fields: Unpack[EstimateFields],
) -> Flow[EstimateReply]:
    """Estimate d E[reward] / d logits, the direction that raises the reward.

    Give one of `table=`, `factors=`, `url=` and `reward=`, a local function. It gets all rows at
    once, as `reward(samples)` or, when `batched`, `reward(samples, problems)`. For an estimator
    that needs reward gradients it gets points, and returns `(rewards, gradients)`.
    """
    if not callable(reward):
        document = sampling_document(logits, reward, fields)
        reply = yield from session.post("/v1/estimate", document, EstimateReply.model_validate)
        return advance(fields.get("state"), reply)
    rows = yield from open_ask(session, logits, fields)
    arguments = arguments_for(rows, bool(fields.get("batched")))
    result = yield evaluation(session, rows, reward, arguments)
    return (yield from settle(session, rows, answer_from(result, rows)))


def ask(session: Session, logits: Tensor, **fields: Unpack[AskFields]) -> Flow[Ask]:
    """Get the rows that need a reward. Answer with `tell`."""
    return open_ask(session, logits, fields)


def tell(
    session: Session, ask: Ask | str, rewards: Tensor, gradients: Tensor = None
) -> Flow[EstimateReply]:
    """Answer an ask, or its id, with one reward for each row. A refused one can be sent again."""
    ask_id = ask if isinstance(ask, str) else ask.id
    document = {"id": ask_id, "rewards": rewards, "gradients": gradients}
    reply = yield from session.post("/v1/tell", document, EstimateReply.model_validate)
    return advance(state_of(ask), reply)


def open_ask(session: Session, logits: Tensor, fields: Mapping[str, Any]) -> Flow[Ask]:
    document = sampling_document(logits, None, fields)
    if misplaced := document["reward"].keys() & _NOT_FOR_FUNCTIONS:
        raise InvalidRequest(
            f"{min(misplaced)}= does not go with rewards that you compute yourself. Leave it out."
        )
    rows = yield from session.post("/v1/ask", document, Ask.model_validate)
    follow(fields.get("state"), rows)
    return rows


def evaluation(
    session: Session, rows: Ask, function: RewardFunction, arguments: tuple[Any, ...]
) -> Evaluate:
    """If the function raises, zeros close its ask, which would hold the server's room for a day."""

    def closing_tell() -> httpx.Request:
        gradients = None if rows.points is None else np.zeros_like(rows.points)
        document = {"id": rows.id, "rewards": np.zeros(len(rows.problems)), "gradients": gradients}
        return session.request("/v1/tell", document, wait_s=0)

    return Evaluate(function, arguments, closing_tell)


def settle(session: Session, rows: Ask, answer: dict[str, Any]) -> Flow[EstimateReply]:
    """Tell what a local function returned. The caller never saw it, so an error carries it."""
    try:
        return (yield from tell(session, rows, **answer))
    except GradmillError as error:
        error.ask, error.answer = rows, answer
        raise


def rollouts(
    session: Session, rewards: Tensor, *, logits: Tensor = None, **fields: Unpack[RolloutFields]
) -> Flow[RolloutsReply]:
    """Get advantages for episodes already played and, with `logits` and `actions`, a gradient."""
    document = {"rewards": rewards, "logits": logits, **fields}
    return session.post("/v1/rollouts", document, RolloutsReply.model_validate)


def compare(
    session: Session,
    logits: Tensor,
    reward: Mapping[str, Any] | None = None,
    **fields: Unpack[CompareFields],
) -> Flow[CompareReply]:
    """Rank estimators on one request, at equal `samples`. A callback is called for each repeat."""
    document = sampling_document(logits, reward, fields)
    return session.post("/v1/compare", document, CompareReply.model_validate)


def estimators(session: Session) -> Flow[list[EstimatorInfo]]:
    """List the server's estimators."""
    reply = yield from session.fetch("GET", "/v1/estimators", EstimatorsReply.model_validate)
    return reply.estimators


def ready(session: Session) -> Flow[bool]:
    """Whether a request would be served now. It neither raises nor retries."""
    return session.probe("/health/ready")


def send(session: Session, path: str, document: Any) -> Flow[dict[str, Any]]:
    """Post a ready-made request document. The reply is plain data holding numpy arrays."""
    return session.post(path, document, _unpack_all)


def _unpack_all(part: Any) -> Any:
    if isinstance(part, list):
        return [_unpack_all(item) for item in part]
    if not isinstance(part, dict):
        return part
    if isinstance(part.get("data"), bytes):
        array = np.frombuffer(part["data"], PACKED_DTYPES[part["dtype"]])
        return array.reshape(part["shape"]).copy()
    return {name: _unpack_all(value) for name, value in part.items()}
