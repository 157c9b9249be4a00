import asyncio
from datetime import UTC, datetime, timedelta
from unittest.mock import AsyncMock

import numpy as np
import pytest

from gradmill_engine.estimation import schedule
from gradmill_protocol.validation import parse_tell, read_ask, read_tell
from gradmill_protocol.wire.errors import QueueFull
from gradmill_protocol.wire.limits import Limits
from gradmill_protocol.work.estimates import Tell
from gradmill_queue import Job, formats
from gradmill_queue.asks import Asks
from gradmill_queue.jobs import Told, is_large_fit
from testbed.jobs import SMALL, eventually, make_job, metric, reply_to

QUESTION = {"logits": SMALL["logits"], "estimator": "rloo", "seed": 1}


def tell(queue, ask, rewards):
    return queue.run(Job(work=Tell(ask["id"], rewards, None, 60), deadline_s=60))


def tell_rows(queue, ask, rows, deadline_s=60, **fields):
    work = Tell(ask["id"], np.ones(len(rows)), None, 60, rows=np.array(rows, int), **fields)
    return queue.run(Job(work=work, deadline_s=deadline_s))


async def test_an_ask_of_many_chunks_gives_the_tables_gradient(queue, monkeypatch):
    monkeypatch.setattr(schedule, "BLOCK_ELEMENTS", 50)
    ask = await reply_to(queue, QUESTION, read=read_ask)
    assert (await queue.asks.shape(ask["id"], "")).rows == len(ask["samples"]) == 256
    left = datetime.fromisoformat(ask["expires_at"]) - datetime.now(UTC)
    assert timedelta(hours=23.9) < left <= timedelta(days=1)
    told = (await tell(queue, ask, ask["samples"] + 1.0)).reply
    assert told["gradient"] == pytest.approx((await reply_to(queue, SMALL | QUESTION))["gradient"])


@pytest.mark.parametrize(("name", "large"), [("auto", True), ("rloo", False)])
async def test_a_tell_knows_from_its_ask_whether_it_is_a_large_fit(queue, name, large):
    batch = {"logits": [[[0] * 10] * 20] * 64, "batched": True, "samples": 256, "estimator": name}
    ask = await reply_to(queue, batch, read=read_ask)
    request = parse_tell({"id": ask["id"], "rewards": [0] * len(ask["samples"])})
    work = read_tell(request, await queue.asks.shape(ask["id"], ""), Limits())
    assert is_large_fit(Job(work=work, deadline_s=60)) == large
    assert not is_large_fit(make_job(batch, read=read_ask))


async def test_of_rival_tells_one_wins_and_only_it_can_be_repeated(queue):
    ask = await reply_to(queue, QUESTION, read=read_ask)
    rivals = [ask["samples"] * scale for scale in (1.0, 2.0, 3.0)]
    first = await asyncio.gather(*(tell(queue, ask, rewards) for rewards in rivals))
    assert sorted(o.error.status if o.error else 200 for o in first) == [200, 409, 409]
    for rewards, before in zip(rivals, first, strict=True):
        again = await tell(queue, ask, rewards)
        if before.error:
            assert again.error.status == 409
        else:
            assert np.array_equal(again.reply["gradient"], before.reply["gradient"])


@pytest.mark.parametrize("any_queue", ["redis"], indirect=True)
@pytest.mark.parametrize(("meanwhile", "steps"), [(None, 1), ("a step", 2), ("deleted", 0)])
async def test_a_repeat_never_gets_a_summary_that_its_run_did_not_take(
    any_queue, monkeypatch, meanwhile, steps
):
    queue, asks, stored = any_queue, [], []
    for _ in range(2):
        job = make_job(QUESTION | {"run": "ours"}, read=read_ask)
        await queue.runs.join(
            "", job.work.estimate.run, job.work.estimate.run_problem, shared=False
        )
        asks.append((await queue.run(job)).reply)
    if meanwhile == "a step":
        await tell(queue, asks[1], asks[1]["samples"] + 1.0)
    elif meanwhile == "deleted":
        await queue.runs.delete("", "ours")

    async def note_what_is_stored(key, put, write=queue.records.put):
        if (written := await write(key, put)) and key.kind == "ask":
            stored.append((formats.unpack(put.body, Told).reply["run"], bool(put.if_written)))
        return written

    monkeypatch.setattr(queue.records, "put", note_what_is_stored)
    told = (await tell(queue, asks[0], asks[0]["samples"] + 1.0)).reply
    assert told["run"]["steps"] == steps
    assert stored == [(told["run"], meanwhile != "deleted")]


async def test_a_row_that_comes_while_an_ask_is_being_finished_is_refused(any_queue, monkeypatch):
    ask, late = await reply_to(any_queue, QUESTION, read=read_ask), []

    async def settle_after_a_late_row(*arguments, settle=Asks.settle, **keywords):
        late.append(await tell_rows(any_queue, ask, [9]))
        return await settle(*arguments, **keywords)

    await tell_rows(any_queue, ask, [0, 1])
    monkeypatch.setattr(Asks, "settle", settle_after_a_late_row)
    finished = await tell_rows(any_queue, ask, [], on_missing="drop", final=True)
    assert finished.reply["diagnostics"]["missing"] == 254
    assert "without a reward for row 9" in late[0].error.detail


async def test_a_row_that_comes_in_for_want_of_a_lock_is_used(any_queue, monkeypatch):
    queue, ask = any_queue, await reply_to(any_queue, QUESTION, read=read_ask)
    await tell_rows(queue, ask, [0, 1])

    async def settle_after_a_late_row(asks, *arguments):
        monkeypatch.undo()
        assert (await tell_rows(queue, ask, [9])).reply["missing"] == 253
        return await asks.settle(*arguments)

    monkeypatch.setattr(Asks, "append", AsyncMock(side_effect=QueueFull("No room.")))
    monkeypatch.setattr(Asks, "settle", settle_after_a_late_row)
    finished = await tell_rows(queue, ask, [], on_missing="drop", final=True)
    assert finished.reply["diagnostics"]["missing"] == 253


@pytest.mark.parametrize("fault", ["refused", "overdue"])
async def test_an_ask_that_could_not_be_finished_takes_rows_again(any_queue, monkeypatch, fault):
    queue = any_queue
    ask = await reply_to(queue, QUESTION | {"temperature": 1e-100, "logits": [0, 0]}, read=read_ask)
    await tell_rows(queue, ask, [0, 1])
    with monkeypatch.context() as patch:
        if fault == "overdue":
            patch.setattr(Asks, "settle", lambda *_, **__: asyncio.sleep(60))
        # At this temperature, a reward of 1e90 overflows.
        on_missing, deadline_s = (1e90, 60) if fault == "refused" else ("drop", 0.3)
        failed = await tell_rows(queue, ask, [], deadline_s, on_missing=on_missing, final=True)
    assert failed.error.status == (422 if fault == "refused" else 504)
    await eventually(lambda: metric("jobs_in_hand") == 0)
    assert (await tell_rows(queue, ask, [9])).reply["missing"] == 253
