"""What each endpoint does. `operations` gives them their paths and their documentation."""

import asyncio
import math
from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import parse_qs

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from gradmill_protocol import validation
from gradmill_protocol.catalog.estimators import describe_catalog
from gradmill_protocol.wire.errors import InvalidRequest, Unavailable, quoted
from gradmill_protocol.wire.limits import Limits
from gradmill_protocol.work.digests import digest_of_request
from gradmill_protocol.work.estimates import Estimate
from gradmill_protocol.work.kinds import Work
from gradmill_queue import Idempotency, Job, JobView, Queue, QueueStats, refusals
from gradmill_queue.sizing import weigh
from gradmill_service.exchange import Exchange
from gradmill_service.metrics import exposition

LONGEST_WAIT_S = 300
LONGEST_IDEMPOTENCY_KEY = 255
# A probe must get its answer before its own timeout, even from a Redis that hangs.
_PROBE_TIMEOUT_S = 2.0


class Endpoints:
    def __init__(self, queue: Queue, limits: Limits, shared: bool, draining: asyncio.Event) -> None:
        self._queue = queue
        self._limits = limits
        self._shared = shared
        self._draining = draining

    async def estimate(self, exchange: Exchange) -> None:
        await self._serve(exchange, validation.read_estimate)

    async def ask(self, exchange: Exchange) -> None:
        await self._serve(exchange, validation.read_ask)

    async def rollouts(self, exchange: Exchange) -> None:
        await self._serve(exchange, validation.read_rollouts)

    async def ppo(self, exchange: Exchange) -> None:
        await self._serve(exchange, validation.read_ppo)

    async def compare(self, exchange: Exchange) -> None:
        await self._serve(exchange, validation.read_compare)

    async def tell(self, exchange: Exchange) -> None:
        await self._run(exchange, await self._read_tell(exchange))

    async def submit_job(self, exchange: Exchange) -> None:
        key = _idempotency_key(exchange)
        work, idempotency = await exchange.read(partial(self._read_job, key))
        view = await self._queue.submit(self._job(exchange, work), idempotency)
        exchange.reply_headers.append((b"location", f"/v1/jobs/{view.id}".encode()))
        await self._show(exchange, view, 202)

    async def get_job(self, exchange: Exchange) -> None:
        job_id, wait_s = exchange.scope["path_params"]["id"], _wait_s(exchange)
        look = partial(self._queue.look, job_id, exchange.owner)
        view = None
        if wait_s:
            # A long poll must not hold up a shutdown: it ends early, with the job as it stands.
            ended = asyncio.create_task(look(wait_s))
            draining = asyncio.create_task(self._draining.wait())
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
        await self._show(exchange, view)

    async def cancel_job(self, exchange: Exchange) -> None:
        job_id = exchange.scope["path_params"]["id"]
        await self._show(exchange, await self._queue.cancel(job_id, exchange.owner))

    async def estimators(self, exchange: Exchange) -> None:
        await exchange.reply(describe_catalog())

    async def live(self, exchange: Exchange) -> None:
        await exchange.reply({"status": "live"})

    async def ready(self, exchange: Exchange) -> None:
        stats = await self._stats()
        if stats is None:
            raise refusals.no_queue()
        if not stats.workers:
            raise refusals.no_worker()
        await exchange.reply({"status": "ready"})

    async def metrics(self, exchange: Exchange) -> None:
        await exchange.write(exposition(await self._stats()), CONTENT_TYPE_PLAIN_0_0_4)

    async def _serve(self, exchange: Exchange, reader: Callable[[Any, Limits], Work]) -> None:
        await self._run(exchange, await exchange.read(lambda body: reader(body, self._limits)))

    async def _run(self, exchange: Exchange, work: Work) -> None:
        outcome = await exchange.while_connected(self._queue.run(self._job(exchange, work)))
        exchange.report(outcome.timings)
        if outcome.error:
            raise outcome.error
        await exchange.reply(outcome.reply)

    async def _read_tell(self, exchange: Exchange) -> Work:
        document, ask_id = await exchange.read(lambda body: (body, validation.read_tell_id(body)))
        expected = await self._queue.asks.shape(ask_id, exchange.owner)
        return await exchange.compute(
            partial(validation.read_tell, document, expected, self._limits)
        )

    def _read_job(self, key: str | None, document: Any) -> tuple[Estimate, Idempotency | None]:
        work = validation.read_estimate(document, self._limits, background=True)
        if key is None:
            return work, None
        seeded = document.get("seed") is not None
        return work, Idempotency(key, digest_of_request(work, seeded=seeded))

    def _job(self, exchange: Exchange, work: Work) -> Job:
        job = Job(
            work=work,
            deadline_s=work.deadline_s,
            owner=exchange.owner,
            shared=self._shared,
            request_id=exchange.request_id,
        )
        exchange.job_id = job.id
        return job

    async def _show(self, exchange: Exchange, view: JobView, status: int = 200) -> None:
        exchange.job_id = view.id
        document: dict[str, Any] = {
            "id": view.id,
            "status": view.status,
            "durable": self._queue.durable,
            "progress": view.progress,
        }
        if outcome := view.outcome:
            exchange.report(outcome.timings)
            if outcome.error:
                document["error"] = outcome.error.to_problem()
            else:
                document["result"] = outcome.reply
        await exchange.reply(document, status)

    async def _stats(self) -> QueueStats | None:
        try:
            async with asyncio.timeout(_PROBE_TIMEOUT_S):
                return await self._queue.stats()
        except (TimeoutError, Unavailable):
            return None


def _idempotency_key(exchange: Exchange) -> str | None:
    key = exchange.headers.get(b"idempotency-key")
    if key is not None and not 0 < len(key) <= LONGEST_IDEMPOTENCY_KEY:
        raise InvalidRequest(
            f"Idempotency-Key must have 1 to {LONGEST_IDEMPOTENCY_KEY} characters. Use a UUID."
        )
    return None if key is None else key.decode("latin-1")


def _wait_s(exchange: Exchange) -> float:
    text = parse_qs(exchange.scope["query_string"].decode("latin-1")).get("wait", ["0"])[-1]
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise InvalidRequest(f"wait is {quoted(text)}. Send seconds, as in ?wait=30.")
    return min(seconds, LONGEST_WAIT_S)
