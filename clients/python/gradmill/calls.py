"""The calls for estimates, jobs and runs. Each becomes a method of both clients."""

import math
import time
import uuid
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Unpack

from gradmill.documents import sampling_document
from gradmill.errors import DeadlineExceeded, InvalidRequest, JobCancelled, from_problem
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
from gradmill.state import Job, RunState, advance, follow, state_of
from gradmill_protocol.wire.replies import (
    CompareReply,
    EstimateReply,
    EstimatorInfo,
    EstimatorsReply,
    PpoReply,
    RolloutsReply,
    RunReply,
    RunStep,
    RunSummary,
)
from gradmill_protocol.wire.tensors import unpack_reply_tensor

if TYPE_CHECKING:
    from gradmill_protocol.wire.study_replies import StudySummary

_POLL_S = 20.0
_POLL_WITH_BAR_S = 0.5
_BAR = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"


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
    resumed = await session.fetch("POST", f"{_job_path(job)}/resume", Job.model_validate)
    return follow(state or state_of(job), resumed)


async def look(session: Session, job: Job | str, *, wait_s: float = 0.0) -> Job:
    """Look at a job, after waiting up to `wait_s` for it to end."""
    found = await session.fetch("GET", _job_path(job), Job.model_validate, wait_s)
    return follow(state_of(job), found)


async def cancel(session: Session, job: Job | str) -> Job:
    """Stop a job. One that has ended stays as it is."""
    return await session.fetch("DELETE", _job_path(job), Job.model_validate)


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


def _job_path(job: Job | str) -> str:
    return path_of("/v1/jobs", job if isinstance(job, str) else job.id)
