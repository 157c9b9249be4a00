import asyncio
from unittest.mock import Mock

import pytest

from gradmill_worker.jobs import compute


@pytest.mark.parametrize(
    ("started", "long_turns", "released"), [(True, 0, True), (True, 1, False), (False, 0, False)]
)
async def test_a_started_gpu_is_emptied_between_long_jobs(
    started, long_turns, released, monkeypatch
):
    monkeypatch.setattr(compute, "_GPU_RELEASE_INTERVAL_S", 0.0)
    monkeypatch.setattr(asyncio, "to_thread", lambda call: asyncio.sleep(0, call()))
    threads = compute.Compute(Mock(gpu_started=started))
    threads.backlog("long")["a key"] = long_turns
    watching = asyncio.create_task(threads.watch())
    for _ in range(20):
        await asyncio.sleep(0)
    assert not watching.done()
    watching.cancel()
    assert threads.devices.release_memory.called == released
