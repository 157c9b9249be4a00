"""The routes of background jobs."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from gradmill_protocol import validation
from gradmill_protocol.requests import CompareRequest, EstimateRequest
from gradmill_protocol.validation.study_use import as_deterministic, study_named_in
from gradmill_protocol.wire.encoding import rfc3339
from gradmill_protocol.wire.errors import GradmillError
from gradmill_protocol.wire.flat import Form
from gradmill_protocol.wire.limits import DEFAULT_JOB_DEADLINE_S
from gradmill_protocol.wire.replies import JobReply, JobsPage
from gradmill_protocol.work import digests
from gradmill_protocol.work.estimates import Estimate
from gradmill_protocol.work.kinds import Compare, Work
from gradmill_queue import refusals
from gradmill_queue.jobs import Idempotency, JobView, weigh
from gradmill_service.backend import Backend, Routes
from gradmill_service.exchange import Exchange
from gradmill_service.parameters import ONCE, PAGE, WAIT, page_of, read_key, read_page, read_wait
from gradmill_service.study_use import job_with_study, read_with_study

routes = Routes()


@routes.add("POST /v1/jobs", JobReply, EstimateRequest, (409,), ONCE, status=202)
async def submit_job(api: Backend, exchange: Exchange) -> None:
    """Start an estimate in the background. Takes what `/v1/estimate` takes. The default deadline is
    a day."""
    await _submit(api, exchange, validation.read_estimate)


@routes.add("POST /v1/compare/jobs", JobReply, CompareRequest, (409,), ONCE, status=202)
async def submit_comparison(api: Backend, exchange: Exchange) -> None:
    """Start a comparison in the background. Takes what `/v1/compare` takes. The job ends with a
    `comparison`."""
    await _submit(api, exchange, validation.read_compare)


@routes.add("GET /v1/jobs", JobsPage, parameters=PAGE)
async def list_jobs(api: Backend, exchange: Exchange) -> None:
    """List the jobs. This key's jobs, newest first, without their results."""
    views, following = await api.queue.jobs(exchange.owner, *read_page(exchange))
    await exchange.reply(page_of("jobs", [_describe(api, view) for view in views], following))


@routes.add("POST /v1/jobs/{id}/resume", JobReply, errors=(409, 413, 429), status=202)
async def resume_job(api: Backend, exchange: Exchange) -> None:
    """Resume a job. Queues a failed or cancelled job again. It calls back only for rows that have
    no answer."""
    deadline_s = min(DEFAULT_JOB_DEADLINE_S, api.limits.max_deadline_s)
    view = await api.queue.resume(exchange.path_id, exchange.owner, deadline_s)
    await _show(api, exchange, view, 202)


@routes.add("GET /v1/jobs/{id}", JobReply, errors=(429,), parameters=WAIT)
async def get_job(api: Backend, exchange: Exchange) -> None:
    """Look at a job. Its status and progress, and once it has ended, its `result` or `error`."""
    look, view = partial(api.queue.look, exchange.path_id, exchange.owner), None
    if wait_s := read_wait(exchange):
        # A long poll must not hold up a shutdown: it ends early, with the job as it stands.
        ended = asyncio.create_task(look(wait_s))
        draining = asyncio.create_task(api.draining.wait())
        try:
            first = asyncio.wait((ended, draining), return_when=asyncio.FIRST_COMPLETED)
            await exchange.while_connected(first)
            view = ended.result() if ended.done() else None
        finally:
            ended.cancel()
            draining.cancel()
    view = view or await look()
    # A short request can fetch a large result, any number of times at once.
    exchange.holding.require_room(size := weigh(view))
    exchange.holding.resize(size)
    await _show(api, exchange, view)


@routes.add("DELETE /v1/jobs/{id}", JobReply)
async def cancel_job(api: Backend, exchange: Exchange) -> None:
    """Cancel a job. Stops its work and its callbacks. A job that has ended stays as it is."""
    await _show(api, exchange, await api.queue.cancel(exchange.path_id, exchange.owner))


async def _submit(
    api: Backend, exchange: Exchange, reader: Callable[..., Estimate | Compare]
) -> None:
    key = read_key(exchange)

    def read(document: Any) -> tuple[Work, str]:
        work = reader(document, api.limits, background=True)
        seeded = document.get("seed") is not None
        return work, digests.full_digest(work, seeded=seeded) if key else ""

    # A repeat never opens its study, which may have filled up or been deleted since.
    if key and (earlier := await api.queue.submitted_under(key, exchange.owner)):
        job_id, digest = earlier
        if not await exchange.read(partial(_repeats, digest, read)):
            raise refusals.reused_key()
        view = await api.queue.view(job_id, exchange.owner)
    else:
        work, digest = await read_with_study(api, exchange, read)
        job = await job_with_study(api, exchange, work)
        await api.join_run(exchange, job.work)
        view = await api.queue.submit(job, Idempotency(key, digest) if key else None)
    await _show(api, exchange, view, 202)


def _repeats(digest: str, read: Callable[[Any], tuple[Work, str]], document: Any) -> bool:
    # The first request was read as deterministic if its study was so at the time.
    with suppress(GradmillError):
        if study_named_in(document) and digests.matches(
            digest, read(as_deterministic(document))[1]
        ):
            return True
    return digests.matches(digest, read(document)[1])


async def _show(api: Backend, exchange: Exchange, view: JobView, status: int = 200) -> None:
    exchange.job_id = view.id
    if status == 202:
        exchange.reply_headers.append((b"location", f"/v1/jobs/{view.id}".encode()))
    if outcome := view.outcome:
        exchange.report(outcome.timings)
    await exchange.reply(_describe(api, view), status, outcome.form if outcome else Form())


def _describe(api: Backend, view: JobView) -> dict[str, Any]:
    document: dict[str, Any] = {
        "id": view.id,
        "status": view.status,
        "durable": api.queue.durable,
        "progress": view.progress,
    }
    if view.created_at is not None:
        document["created_at"] = rfc3339(view.created_at)
    if view.outcome and view.outcome.error:
        document["error"] = view.outcome.error.to_problem()
    elif view.outcome and (reply := view.outcome.reply):
        document["result" if "gradient" in reply else "comparison"] = reply
    return document
