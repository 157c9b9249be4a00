"""The calls on one study. Each becomes a method of `Study` and `AsyncStudy`."""

import uuid
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gradmill.documents import as_array
from gradmill.errors import InvalidRequest
from gradmill.fields import StudyFields, Tensor
from gradmill.session import Runtime, Session, path_of
from gradmill_protocol.wire.study_replies import (
    BestRow,
    StudyCounts,
    StudyReply,
    StudyRowsReply,
    StudySummary,
    SuggestReply,
)
from gradmill_protocol.wire.tensors import Array

Rows: TypeAlias = Any
"""Dicts by name in a study with `variables`, and otherwise `[rows, variables]` indices."""

_ROWS_PER_PAGE = 10_000


class StudySession(NamedTuple):
    session: Session
    summary: StudySummary
    path: str

    @property
    def runtime(self) -> Runtime:
        return self.session.runtime


async def open_study(session: Session, name: str, definition: StudyFields) -> StudySession:
    path = path_of("/v1/studies", name)
    if all(value is None for value in definition.values()):
        summary = await session.fetch("GET", path, StudySummary.model_validate)
    else:
        summary = await session.post(path, definition, StudySummary.model_validate, method="PUT")
    return StudySession(session, summary, path)


async def suggest(
    study: StudySession,
    count: int = 1,
    *,
    seed: int | None = None,
    remaining: int | None = None,
    total: int | None = None,
    patience_s: float | None = None,
) -> Rows:
    """The rows most worth evaluating. They are pending until they are added.

    A deterministic study gives fewer once none is left. If you know how many rows you will ask for
    after these, pass it as `remaining`: the search then ends on its best guesses. `total` bounds
    the study's evaluations plus the rows that have been pending for less than `patience_s`.
    """
    document = {"count": count, "seed": seed, "remaining": remaining}
    budget = {"total": total, "patience_s": patience_s}
    path = f"{study.path}/suggest"
    reply = await study.session.post(path, document | budget, SuggestReply.model_validate)
    return reply.samples if reply.settings is None else reply.settings


async def add(
    study: StudySession,
    samples: Rows = None,
    rewards: Tensor = ...,
    *,
    settings: Rows = None,
    replace: bool = False,
    idempotency_key: str | None = None,
) -> StudyCounts:
    """Add rows and their rewards, or one row and its reward. None or NaN marks a failure.

    With `replace`, they take the place of what is stored for the same rows. A key is always sent,
    so a retry adds nothing twice.
    """
    if rewards is ... or (samples is None) == (settings is None):
        raise InvalidRequest("Give the rows once, as samples or as settings, and their rewards.")
    samples = settings if samples is None else samples
    if not isinstance(rewards, list | tuple | range) and not getattr(rewards, "ndim", 0):
        rewards = [rewards]
        if isinstance(row := as_array(samples, "samples"), np.ndarray) and row.ndim == 1:
            samples = row[None]
    document = _rows_document(samples)
    document |= {"rewards": rewards if len(rewards) else [], "replace": replace}
    key = uuid.uuid4().hex if idempotency_key is None else str(idempotency_key)
    return await study.session.post(f"{study.path}/rows", document, StudyCounts.model_validate, key)


async def release(study: StudySession, samples: Rows = None) -> StudyCounts:
    """Give back suggested rows that will not be evaluated, so that they can be suggested again.

    By default all pending rows, such as those of a process that was killed.
    """
    document: dict[str, Any] = {} if samples is None else _rows_document(samples)
    return await study.session.post(f"{study.path}/release", document, StudyCounts.model_validate)


async def describe(study: StudySession) -> StudyReply:
    """The study's definition, its counts of rows, and its best row."""
    return await study.session.fetch("GET", study.path, StudyReply.model_validate)


async def best(study: StudySession) -> BestRow | None:
    """The row believed best, with its reward. For a noisy reward that is its estimated mean."""
    return (await describe(study)).best


async def rows(study: StudySession) -> tuple[Rows, Array]:
    """All rows and their rewards, oldest first. A failed row's reward is NaN."""
    pages = await study.session.pages(
        f"{study.path}/rows", lambda page: [StudyRowsReply(**page)], None, _ROWS_PER_PAGE
    )
    rewards = np.concatenate([page.rewards for page in pages])
    if study.summary.variables:
        return [row for page in pages for row in page.settings or ()], rewards
    return np.concatenate([page.samples for page in pages]), rewards


async def delete(study: StudySession) -> None:
    """Delete the study and its rows, for good."""
    return await study.session.fetch("DELETE", study.path, lambda _: None)


def _rows_document(rows: Rows) -> dict[str, Any]:
    if isinstance(rows, Mapping):
        return {"settings": [rows]}
    if isinstance(rows, list | tuple) and rows and isinstance(rows[0], Mapping):
        return {"settings": rows}
    if not isinstance(array := as_array(rows, "samples"), np.ndarray):
        return {"samples": array}
    if not array.size:
        return {"samples": []}
    with np.errstate(invalid="ignore"):
        narrow = array.astype(np.uint8)
    return {"samples": narrow if np.array_equal(narrow, array) else array}
