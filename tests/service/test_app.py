"""The application in this process, where faults and slow steps can be planted."""

import asyncio
import threading

import httpx
import pytest

from gradmill_protocol.wire import encoding
from gradmill_queue import QueueSettings
from gradmill_queue.embedded.memory import MemoryQueue
from gradmill_queue.jobs import Outcome
from gradmill_service.app import create_app
from gradmill_service.settings import ServiceSettings
from tests.service.wire import THREE_ARMS, problem, reply


def client_of(answer):
    """For an app whose queue gives `answer(job)` as the reply."""

    class PlantedQueue(MemoryQueue):
        async def run(self, job):
            return Outcome(reply=answer(job))

    app = create_app(PlantedQueue(QueueSettings()), ServiceSettings(api_keys=None))
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")


@pytest.mark.parametrize(
    ("fault", "status", "code"),
    [(KeyError("private"), 500, "internal_error"), (MemoryError(), 503, "out_of_memory")],
)
async def test_an_unexpected_exception_is_a_problem_document(fault, status, code):
    def fail(job):
        raise fault

    async with client_of(fail) as client:
        response = await client.post("/v1/estimate", json=THREE_ARMS)
        assert "private" not in problem(response, status, code)
        assert (await client.get("/health/live")).is_success


@pytest.mark.parametrize("step", ["decode", "encode"])
async def test_a_small_request_passes_a_large_one(monkeypatch, step):
    began, passed = threading.Event(), threading.Event()

    def slow_the_first_time(*arguments):
        if not began.is_set():
            began.set()
            assert passed.wait(10)
        return getattr(encoding, step)(*arguments)

    monkeypatch.setattr(f"gradmill_service.exchange.{step}", slow_the_first_time)
    values = [0.5] * 100_000
    async with client_of(lambda job: {"gradient": job.work.policy.logits}) as client:
        large = client.post("/v1/estimate", json={"logits": values, "reward": {"table": values}})
        large = asyncio.create_task(large)
        await asyncio.to_thread(began.wait, 10)
        reply(await client.post("/v1/estimate", json=THREE_ARMS))
        passed.set()
        reply(await large)
