"""The calls for background jobs. Each becomes a method of both clients."""

import math
import time
import uuid
from collections.abc import Mapping
from typing import Any, Unpack

from gradmill.documents import sampling_document
from gradmill.errors import DeadlineExceeded, InvalidRequest, JobCancelled, from_problem
from gradmill.fields import CompareFields, EstimateFields, Tensor
from gradmill.session import Session, path_of
from gradmill.state import Job, RunState, advance, follow, state_of
from gradmill_protocol.wire.replies import CompareReply, EstimateReply

_POLL_S = 20.0
_POLL_WITH_BAR_S = 0.5
_BAR = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"


async def submit(
    session: Session,
    logits: Tensor,
    reward: Mapping[str, Any] | None = None,
    *,
    idempotency_key: str | None = None,
    **fields: Unpack[EstimateFields],
) -> Job:
    """Start an estimate in the background.

    A key is always sent, so a retry never starts a second job. Give your own to find the same
    job again after your program restarts.
    """
    document = sampling_document(logits, reward, fields)
    started = await _start(session, "/v1/jobs", document, idempotency_key)
    return follow(fields.get("state"), started)


async def submit_compare(
    session: Session,
    logits: Tensor,
    reward: Mapping[str, Any] | None = None,
    *,
    idempotency_key: str | None = None,
    **fields: Unpack[CompareFields],
) -> Job:
    """Start a comparison in the background. Take its result with `wait_compare`."""
    document = sampling_document(logits, reward, fields)
    return await _start(session, "/v1/compare/jobs", document, idempotency_key)


async def _start(session: Session, path: str, document: Any, idempotency_key: str | None) -> Job:
    key = uuid.uuid4().hex if idempotency_key is None else str(idempotency_key)
    return await session.post(path, document, Job.model_validate, key)


async def list_jobs(session: Session, *, limit: int | None = None) -> list[Job]:
    """This key's jobs, newest first and without their results: all, or the first `limit`."""
    return await session.list_all("/v1/jobs", Job, limit)


async def resume(session: Session, job: Job | str, *, state: RunState | None = None) -> Job:
    """Queue a failed or cancelled job again. It calls back only for rows that have no answer.

    With a job's id, such as an error's `job`, pass the run's `state` to have the result reach it.
    """
    resumed = await session.fetch("POST", f"{_path(job)}/resume", Job.model_validate)
    return follow(state or state_of(job), resumed)


async def look(session: Session, job: Job | str, *, wait_s: float = 0.0) -> Job:
    """Look at a job, after waiting up to `wait_s` for it to end."""
    found = await session.fetch("GET", _path(job), Job.model_validate, wait_s)
    return follow(state_of(job), found)


async def cancel(session: Session, job: Job | str) -> Job:
    """Stop a job. One that has ended stays as it is."""
    return await session.fetch("DELETE", _path(job), Job.model_validate)


async def wait(
    session: Session,
    job: Job | str,
    *,
    timeout_s: float | None = None,
    progress: bool | None = None,
) -> EstimateReply:
    """Return a job's result, or raise its error. The job goes on if `timeout_s` passes first.

    By default a progress bar shows on a terminal, once the wait has lasted a second.
    """
    ended = await _wait(session, job, timeout_s, progress)
    if ended.result is None:
        raise InvalidRequest(f"Job {ended.id} is a comparison. Use wait_compare.")
    return advance(state_of(job), ended.result)


async def wait_compare(
    session: Session,
    job: Job | str,
    *,
    timeout_s: float | None = None,
    progress: bool | None = None,
) -> CompareReply:
    """`wait`, for a comparison."""
    ended = await _wait(session, job, timeout_s, progress)
    if ended.comparison is None:
        raise InvalidRequest(f"Job {ended.id} is an estimate. Use wait.")
    return ended.comparison


async def _wait(
    session: Session, job: Job | str, timeout_s: float | None, progress: bool | None
) -> Job:
    from tqdm import tqdm

    end = math.inf if timeout_s is None else time.monotonic() + timeout_s
    hidden = None if progress is None else not progress
    delay = 0 if progress else 1
    with tqdm(total=1.0, bar_format=_BAR, disable=hidden, delay=delay, miniters=0) as bar:
        while True:
            left = max(end - time.monotonic(), 0.0)
            poll_s = min(left, _POLL_S if bar.disable else _POLL_WITH_BAR_S)
            found = await look(session, job, wait_s=round(poll_s, 3))
            bar.set_description_str(found.status, refresh=False)
            bar.update(found.progress - bar.n)
            if found.status == "succeeded":
                return found
            if found.status in ("failed", "cancelled"):
                cancelled = JobCancelled(f"Job {found.id} was cancelled.", "job_cancelled")
                error = cancelled if found.error is None else from_problem(found.error)
                error.job = found.id
                raise error
            if time.monotonic() >= end:
                raise DeadlineExceeded(
                    f"Job {found.id} is still {found.status}. Wait again, or cancel it.",
                    "still_running",
                )


def _path(job: Job | str) -> str:
    return path_of("/v1/jobs", job if isinstance(job, str) else job.id)
