"""What all routes share: how each is declared, and the way from work to its reply."""

import asyncio
import inspect
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import BaseModel

from gradmill_protocol import validation
from gradmill_protocol.wire.errors import GradmillError
from gradmill_protocol.work.estimates import Ask, Estimate, Tell
from gradmill_protocol.work.kinds import Work
from gradmill_protocol.work.rollouts import Ppo, Rollouts
from gradmill_protocol.work.state import open_state
from gradmill_queue import Job, Queue
from gradmill_service.errors import shutting_down
from gradmill_service.exchange import Exchange
from gradmill_service.settings import ServiceSettings

_TRACEPARENT = re.compile(rb"00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")
_TRACESTATE = re.compile(rb"[\x20-\x7e]{1,512}")


class Backend:
    def __init__(self, queue: Queue, limits: ServiceSettings, draining: asyncio.Event) -> None:
        self.queue, self.limits, self.draining = queue, limits, draining

    def job_for(self, exchange: Exchange, work: Work) -> Job:
        job = Job(
            work=work,
            deadline_s=work.deadline_s,
            owner=exchange.owner,
            shared=self.limits.shared,
            request_id=exchange.request_id,
            trace=_trace_context(exchange.headers),
        )
        validation.check_memory(work, job.price, self.limits)
        exchange.job_id = job.id
        return job

    async def serve(self, exchange: Exchange, work: Work | Job) -> None:
        """Queue the work, wait for it, and reply."""
        job = work if isinstance(work, Job) else self.job_for(exchange, work)
        await self.join_run(exchange, job.work)
        try:
            outcome = await exchange.while_connected(self.queue.run(job))
        except asyncio.CancelledError:
            # uvicorn cancels what outlasts the drain.
            if await self.queue.keep_for_resume(job):
                raise shutting_down(job.id) from None
            raise
        exchange.report(outcome.timings)
        if outcome.error:
            outcome.error.job = job.id if outcome.resumable else None
            raise outcome.error
        assert outcome.reply is not None
        goes_on = isinstance(job.work, Tell) and "gradient" not in outcome.reply
        await exchange.reply(outcome.reply, 202 if goes_on else 200, outcome.form)

    async def join_run(self, exchange: Exchange, work: Work) -> None:
        """An estimate gets its run's state. Nothing is paid for yet, so it may be refused."""
        step = work.estimate if isinstance(work, Ask) else work
        join = partial(self.queue.runs.join, exchange.owner, shared=self.limits.shared)
        if isinstance(step, Estimate) and step.run and step.state:
            found = await join(step.run, step.run_problem)
            steps, text = int(found.run.steps), found.state
            if text:
                step.state = await exchange.compute(lambda: open_state(text.decode()), len(text))
            # A state falls behind when steps overlap. The run's count never repeats.
            step.state.step = steps
        elif isinstance(step, Rollouts | Ppo) and step.run:
            # These episodes are already played. The reply will say that they were not filed.
            with suppress(GradmillError):
                await join(step.run, "")


Handler = Callable[[Backend, Exchange], Awaitable[None]]


@dataclass(frozen=True)
class Operation:
    """Both a route and its part of the OpenAPI document are made from this."""

    handler: Handler
    method: str
    path: str
    reply: type[BaseModel] | None = None
    """None for plain text, or for a DELETE with no content."""
    request: type[BaseModel] | None = None
    errors: tuple[int, ...] = ()
    """Statuses besides those that follow from its path, its parameters and its body."""
    parameters: tuple[dict[str, Any], ...] = ()
    """Besides those in its path."""
    needs_body: bool = True
    status: int = 200
    unfinished: type[BaseModel] | None = None
    """The reply with status 202, where a 200 needs a further request."""

    @property
    def name(self) -> str:
        return self.handler.__name__

    @property
    def texts(self) -> dict[str, str]:
        """The handler's docstring. Its first sentence is the summary."""
        summary, _, rest = " ".join((inspect.getdoc(self.handler) or "").split()).partition(". ")
        return {"summary": summary, "description": rest}


class Routes(list[Operation]):
    """A module's operations."""

    def add(self, line: str, *models: Any, **details: Any) -> Callable[[Handler], Handler]:
        """Decorates the handler of "METHOD PATH". The rest are the fields of `Operation`."""
        method, path = line.split()

        def register(handler: Handler) -> Handler:
            self.append(Operation(handler, method, path, *models, **details))
            return handler

        return register


def _trace_context(headers: dict[bytes, bytes]) -> dict[str, str]:
    """Well-formed W3C trace headers. The service records no spans, so it passes them on."""
    parent = headers.get(b"traceparent", b"").strip().lower()
    if not _TRACEPARENT.fullmatch(parent):
        return {}
    context = {"traceparent": parent.decode()}
    if _TRACESTATE.fullmatch(state := headers.get(b"tracestate", b"")):
        context["tracestate"] = state.decode()
    return context
