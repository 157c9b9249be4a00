"""The calls for background jobs. Each becomes a method of both clients."""

import math
import time
import uuid
from collections.abc import Mapping
from typing import Any, Unpack
from urllib.parse import quote

from tqdm import tqdm

from gradmill.documents import sampling_document
from gradmill.errors import DeadlineExceeded, JobCancelled, from_problem
from gradmill.fields import EstimateFields, Tensor
from gradmill.flows import Flow
from gradmill.session import Session
from gradmill.state import Job, advance, follow, state_of
from gradmill_protocol.wire.replies import EstimateReply

_POLL_S = 20.0
_POLL_WITH_BAR_S = 0.5
_BAR = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"


def submit(
    session: Session,
    logits: Tensor,
    reward: Mapping[str, Any] | None = None,
    *,
    idempotency_key: str | None = None,
    **fields: Unpack[EstimateFields],
) -> Flow[Job]:
    """Start an estimate in the background.

    A key is always sent, so a retry never starts a second job. Give your own to find the same
    job again after your program restarts.
    """
    document = sampling_document(logits, reward, fields)
    key = uuid.uuid4().hex if idempotency_key is None else str(idempotency_key)
    started = yield from session.post("/v1/jobs", document, Job.model_validate, key)
    follow(fields.get("state"), started)
    return started


def look(session: Session, job: Job | str, *, wait_s: float = 0.0) -> Flow[Job]:
    """Look at a job, after waiting up to `wait_s` for it to end."""
    found = yield from session.fetch("GET", _path(job), Job.model_validate, wait_s)
    follow(state_of(job), found)
    return found


def cancel(session: Session, job: Job | str) -> Flow[Job]:
    """Stop a job. One that has ended stays as it is."""
    return session.fetch("DELETE", _path(job), Job.model_validate)


def wait(
    session: Session,
    job: Job | str,
    *,
    timeout_s: float | None = None,
    progress: bool | None = None,
) -> Flow[EstimateReply]:
    """Return a job's result, or raise its error. The job goes on if `timeout_s` passes first.

    By default a progress bar shows on a terminal, once the wait has lasted a second.
    """
    end = math.inf if timeout_s is None else time.monotonic() + timeout_s
    hidden = None if progress is None else not progress
    delay = 0 if progress else 1
    with tqdm(total=1.0, bar_format=_BAR, disable=hidden, delay=delay, miniters=0) as bar:
        while True:
            left = max(end - time.monotonic(), 0.0)
            poll_s = min(left, _POLL_S if bar.disable else _POLL_WITH_BAR_S)
            found = yield from look(session, job, wait_s=round(poll_s, 3))
            bar.set_description_str(found.status, refresh=False)
            bar.update(found.progress - bar.n)
            if found.result is not None:
                return advance(state_of(job), found.result)
            if found.status == "cancelled":
                raise JobCancelled(f"Job {found.id} was cancelled.", "job_cancelled")
            if found.error is not None:
                raise from_problem(found.error)
            if time.monotonic() >= end:
                raise DeadlineExceeded(
                    f"Job {found.id} is still {found.status}. Wait again, or cancel it.",
                    "still_running",
                )


def _path(job: Job | str) -> str:
    return "/v1/jobs/" + quote(job.strip() if isinstance(job, str) else job.id, safe="")
