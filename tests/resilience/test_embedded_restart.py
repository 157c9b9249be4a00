"""An embedded server that is stopped, and started again at the same address."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.service.wire import post, reply
from tests.support.callbacks import CallbackServer
from tests.support.jobs import calling
from tests.support.processes import Api, wait_until

ASK = {"logits": [0, 1, 0.5], "estimator": "rloo", "samples": 8, "seed": 7}


def stalling_on_the_third_call():
    async def handler(call):
        if len(server.calls) == 3:
            await asyncio.sleep(3600)
        return {"rewards": call.array("samples").sum(1)}

    server = CallbackServer(handler)
    return server


def test_an_open_ask_can_be_told_a_job_goes_on_and_a_request_can_be_resumed():
    with (
        Api(drain_s=1) as api,
        stalling_on_the_third_call() as callback,
        stalling_on_the_third_call() as other,
        ThreadPoolExecutor(1) as thread,
    ):
        bits = {"logits": [0] * 30, "distribution": "bernoulli", "samples": 32}
        request = calling(callback.url, request=bits, max_rows=8, concurrency=1)
        job = reply(post(api, "/v1/jobs", request), 202)
        waiting = thread.submit(
            post, api, "/v1/estimate", calling(other.url, request=bits, max_rows=8)
        )
        wait_until(lambda: len(callback.calls) == len(other.calls) == 3)
        asks = [reply(post(api, "/v1/ask", ASK)) for _ in range(2)]
        tells = [{"id": ask["id"], "rewards": ask["samples"]} for ask in asks]
        expected = reply(post(api, "/v1/tell", tells[0]))["gradient"]

        assert api.stop() == 0
        api.start()
        assert reply(post(api, "/v1/tell", tells[1]))["gradient"] == pytest.approx(expected)
        assert reply(api.http.get(f"/v1/jobs/{job['id']}?wait=60"))["status"] == "succeeded"
        path = f"/v1/jobs/{waiting.result().json()['job']}"
        reply(api.http.post(f"{path}/resume"), 202)
        assert reply(api.http.get(f"{path}?wait=60"))["status"] == "succeeded"
        assert len(callback.calls) == len(other.calls) == 4 + 1
