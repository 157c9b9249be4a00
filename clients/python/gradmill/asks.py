"""Asking and telling, and what becomes of an ask whose call fails."""

import os
from collections import OrderedDict, defaultdict
from typing import Any, Unpack

import numpy as np

from gradmill.documents import plain, sampling_document
from gradmill.errors import InvalidRequest
from gradmill.fields import AskFields, OnMissing, RewardSource, Tensor
from gradmill.session import Session, path_of
from gradmill.state import Ask, TellProgress, advance, follow, state_of
from gradmill_protocol.wire.replies import AskSummary, EstimateReply

# Open asks take the server's room, so a loop that catches errors must not leave them all behind.
_MOST_KEPT = 8
_MOST_KEPT_VALUES = 2**24
# Cleaning up must not hold up Ctrl-C for long, and an ask expires anyway.
_DELETION_S = 2.0

# The sizes of the asks that errors carry, oldest first. It is shared by a process's clients of one
# server and key, since a loop may make a client for each step.
_kept: defaultdict[object, OrderedDict[str, int]] = defaultdict(OrderedDict)


async def ask(session: Session, logits: Tensor, **fields: Unpack[AskFields]) -> Ask:
    """Get the rows that need a reward. Answer with `tell`."""
    document: dict[str, Any] = {"diagnostics": "compact", "compact_samples": True}
    document |= sampling_document(logits, None, fields)
    if misplaced := document["reward"].keys() & RewardSource.__annotations__:
        raise InvalidRequest(
            f"{min(misplaced)}= does not go with rewards that you compute yourself. Leave it out."
        )
    rows = await session.post("/v1/ask", document, Ask.model_validate)
    return follow(fields.get("state"), rows)


async def list_asks(session: Session, *, limit: int | None = None) -> list[AskSummary]:
    """This key's open asks, newest first: all, or the first `limit`."""
    return await session.list_all("/v1/asks", AskSummary, limit)


async def tell(
    session: Session,
    ask: Ask | str,
    rewards: Tensor = None,
    gradients: Tensor = None,
    *,
    rows: Tensor = None,
    on_missing: OnMissing | None = None,
) -> EstimateReply | TellProgress:
    """Answer an ask, or its id, with one reward for each row. A refused one can be sent again.

    With `rows`, indices or a boolean mask, the rewards are those rows' alone, and a `TellProgress`
    comes back until all have one. With `on_missing` and no rewards, the ask is finished as it
    stands. With `precision`, a `TellProgress` whose `ask` is the next round comes back until the
    gradient is good enough.
    """
    ask_id = ask if isinstance(ask, str) else ask.id
    if isinstance(mask := plain(rows), list) and mask and all(type(x) is bool for x in mask):
        if not isinstance(ask, str) and len(mask) != len(ask.problems):
            raise InvalidRequest(
                f"rows is a mask of {len(mask):,}, but this ask has {len(ask.problems):,} rows."
            )
        rows = np.flatnonzero(mask)
    document = {"id": ask_id, "rewards": rewards, "gradients": gradients}
    document |= {"rows": rows, "on_missing": on_missing}
    reply = await session.post("/v1/tell", document, _read_reply)
    if isinstance(reply, EstimateReply) or reply.ask is not None:
        _kept_by(session).pop(ask_id, None)
    if isinstance(reply, EstimateReply):
        return advance(state_of(ask), reply)
    if reply.ask is not None:
        follow(state_of(ask), reply.ask)
    return reply


async def delete_ask(session: Session, ask: Ask | str) -> None:
    """Free an ask that will not be told."""
    return await session.fetch("DELETE", _path(ask), lambda nothing: None)


async def abandon(
    session: Session, ask: Ask, answer: dict[str, Any] | None, error: BaseException
) -> None:
    """Before `error` goes on: delete an ask that has no rewards, or else put them on the error."""
    if answer is None:
        await session.attempt("DELETE", _path(ask), _DELETION_S)
        return
    vars(error).update(ask=ask, answer=answer)
    kept, rows = _kept_by(session), ask.samples if ask.points is None else ask.points
    kept[ask.id] = 0 if rows is None else rows.size
    while len(sizes := list(kept.values())) > (
        _MOST_KEPT if sum(sizes) <= _MOST_KEPT_VALUES else 1
    ):
        await session.attempt("DELETE", _path(kept.popitem(last=False)[0]), _DELETION_S)


def _kept_by(session: Session) -> OrderedDict[str, int]:
    return _kept[os.getpid(), session.identity]


def _path(ask: Ask | str) -> str:
    return path_of("/v1/asks", ask if isinstance(ask, str) else ask.id)


def _read_reply(document: Any) -> EstimateReply | TellProgress:
    return (EstimateReply if "gradient" in document else TellProgress).model_validate(document)
