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
from gradmill.functions import answer_from, arguments_for
from gradmill.server import Server
from gradmill.state import Ask, advance, follow, state_of
from gradmill.steps import Evaluate, Steps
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
    server: Server,
    logits: Tensor,
    reward: RewardFunction | Mapping[str, Any] | None = None,
    **fields: Unpack[EstimateFields],
) -> Steps[EstimateReply]:
    """Estimate d E[reward] / d logits, the direction that raises the reward.

    Give one of `table=`, `factors=`, `url=` and `reward=`, a local function. It gets all rows at
    once, as `reward(samples)` or, when `batched`, `reward(samples, problems)`. For an estimator
    that needs reward gradients it gets points, and returns `(rewards, gradients)`.
    """
    if not callable(reward):
        document = sampling_document(logits, reward, fields)
        reply = yield from server.post("/v1/estimate", document, EstimateReply.model_validate)
        return advance(fields.get("state"), reply)
    rows = yield from open_ask(server, logits, fields)
    arguments = arguments_for(rows, bool(fields.get("batched")))
    result = yield evaluation(server, rows, reward, arguments)
    return (yield from settle(server, rows, answer_from(result, rows)))


def ask(server: Server, logits: Tensor, **fields: Unpack[AskFields]) -> Steps[Ask]:
    """Get the rows that need a reward. Answer with `tell`."""
    return open_ask(server, logits, fields)


def tell(
    server: Server, ask: Ask | str, rewards: Tensor, gradients: Tensor = None
) -> Steps[EstimateReply]:
    """Answer an ask, or its id, with one reward for each row. A refused one can be sent again."""
    ask_id = ask if isinstance(ask, str) else ask.id
    document = {"id": ask_id, "rewards": rewards, "gradients": gradients}
    reply = yield from server.post("/v1/tell", document, EstimateReply.model_validate)
    return advance(state_of(ask), reply)


def open_ask(server: Server, logits: Tensor, fields: Mapping[str, Any]) -> Steps[Ask]:
    document = sampling_document(logits, None, fields)
    if misplaced := document["reward"].keys() & _NOT_FOR_FUNCTIONS:
        raise InvalidRequest(
            f"{min(misplaced)}= does not go with rewards that you compute yourself. Leave it out."
        )
    rows = yield from server.post("/v1/ask", document, Ask.model_validate)
    follow(fields.get("state"), rows)
    return rows


def evaluation(
    server: Server, rows: Ask, function: RewardFunction, arguments: tuple[Any, ...]
) -> Evaluate:
    """If the function raises, zeros close its ask, which would hold the server's room for a day."""

    def closing_tell() -> httpx.Request:
        gradients = None if rows.points is None else np.zeros_like(rows.points)
        document = {"id": rows.id, "rewards": np.zeros(len(rows.problems)), "gradients": gradients}
        return server.request("/v1/tell", document, wait_s=0)

    return Evaluate(function, arguments, closing_tell)


def settle(server: Server, rows: Ask, answer: dict[str, Any]) -> Steps[EstimateReply]:
    """Tell what a local function returned. The caller never saw it, so an error carries it."""
    try:
        return (yield from tell(server, rows, **answer))
    except GradmillError as error:
        error.ask, error.answer = rows, answer
        raise


def rollouts(
    server: Server, rewards: Tensor, *, logits: Tensor = None, **fields: Unpack[RolloutFields]
) -> Steps[RolloutsReply]:
    """Get advantages for episodes already played and, with `logits` and `actions`, a gradient."""
    document = {"rewards": rewards, "logits": logits, **fields}
    return server.post("/v1/rollouts", document, RolloutsReply.model_validate)


def compare(
    server: Server,
    logits: Tensor,
    reward: Mapping[str, Any] | None = None,
    **fields: Unpack[CompareFields],
) -> Steps[CompareReply]:
    """Rank estimators on one request, at equal `samples`. A callback is called for each repeat."""
    document = sampling_document(logits, reward, fields)
    return server.post("/v1/compare", document, CompareReply.model_validate)


def estimators(server: Server) -> Steps[list[EstimatorInfo]]:
    """List the server's estimators."""
    reply = yield from server.fetch("GET", "/v1/estimators", EstimatorsReply.model_validate)
    return reply.estimators


def ready(server: Server) -> Steps[bool]:
    """Whether a request would be served now. It neither raises nor retries."""
    return server.probe("/health/ready")


def send(server: Server, path: str, document: Any) -> Steps[dict[str, Any]]:
    """Post a ready-made request document. The reply is plain data holding numpy arrays."""
    return server.post(path, document, _unpack_all)


def _unpack_all(part: Any) -> Any:
    if isinstance(part, list):
        return [_unpack_all(item) for item in part]
    if not isinstance(part, dict):
        return part
    if isinstance(part.get("data"), bytes):
        array = np.frombuffer(part["data"], PACKED_DTYPES[part["dtype"]])
        return array.reshape(part["shape"]).copy()
    return {name: _unpack_all(value) for name, value in part.items()}
