"""A local reward that fails, is interrupted, or runs on an executor."""

import asyncio
import itertools
import multiprocessing
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import httpx
import numpy as np
import pytest
import torch
from scipy.stats import norm, sem

import gradmill
import gradmill.torch
from gradmill import AsyncClient, Client, InvalidRequest, RunState, serve_reward
from testbed.processes import wait_until

LOGITS, TABLE = [0, 1, 0.5], np.array([1.0, 2.0, 3.0])
SEEDED = {"estimator": "rloo", "samples": 16, "seed": 7}


@pytest.fixture
def threads():
    with ThreadPoolExecutor(4) as executor:
        yield executor


@pytest.fixture
def new_asks(client):
    before = {ask.id for ask in client.asks()}
    return lambda: [ask.id for ask in client.asks() if ask.id not in before]


def raising(error):
    def reward(samples):
        raise error

    return reward


@pytest.mark.parametrize(
    ("reward", "error"),
    [
        (lambda samples: None, gradmill.InvalidRequest),
        (sys.exit, SystemExit),
        (raising(KeyboardInterrupt), KeyboardInterrupt),
        (raising(StopIteration), StopIteration),
    ],
)
@pytest.mark.parametrize("spread", [False, True])
def test_an_ask_with_no_rewards_is_deleted(client, new_asks, threads, reward, error, spread):
    with pytest.raises(error):
        client.estimate(LOGITS, reward, executor=threads if spread else None)
    assert new_asks() == []


async def test_a_cancelled_call_deletes_its_ask(client, new_asks):
    begun = asyncio.Event()

    async def reward(samples):
        begun.set()
        await asyncio.sleep(60)

    async with AsyncClient(client.session.url) as awaiting:
        call = asyncio.create_task(awaiting.estimate(LOGITS, reward))
        await begun.wait()
        assert len(new_asks()) == 1
        call.cancel()
        with pytest.raises(asyncio.CancelledError):
            await call
    assert new_asks() == []


def test_ctrl_c_during_the_tell_carries_the_rewards(client):
    class Interrupting(httpx.HTTPTransport):
        def handle_request(self, request):
            if request.url.path == "/v1/tell":
                raise KeyboardInterrupt
            return super().handle_request(request)

    with pytest.raises(KeyboardInterrupt) as raised:
        Client(client.session.url, transport=Interrupting()).estimate(LOGITS, TABLE.take, **SEEDED)
    told = client.tell(raised.value.ask, **raised.value.answer)
    assert told.gradient == pytest.approx(client.estimate(LOGITS, table=TABLE, **SEEDED).gradient)


def test_a_loop_that_catches_errors_keeps_only_the_newest_asks(client, new_asks):
    errors = []
    for _ in range(12):
        with pytest.raises(gradmill.InvalidRequest, match="row 0, of problem 0") as raised:
            client.estimate(LOGITS, lambda samples: samples * np.nan, **SEEDED)
        errors.append(raised.value)
    assert new_asks() == [error.ask.id for error in errors[:3:-1]]
    assert client.tell(errors[-2].ask, **errors[-2].answer, on_missing=1).expected_reward == 1
    client.delete_ask(errors[-1].ask)
    assert len(new_asks()) == 6
    assert len(client.asks(limit=2)) == 2


def test_an_executor_gives_the_same_gradient_and_state(client, threads):
    request, states = SEEDED | {"estimator": "reinforce"}, [RunState() for _ in range(4)]
    expected = pytest.approx(
        client.estimate(LOGITS, TABLE.take, state=states[0], **request).gradient
    )

    def one_row(samples):
        return TABLE[samples.item()]

    assert (
        client.estimate(LOGITS, one_row, executor=threads, state=states[1], **request).gradient
        == expected
    )
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as processes:
        options = {"executor": processes, "max_rows": 5, "state": states[2]}
        assert client.estimate(LOGITS, TABLE.take, **options, **request).gradient == expected
    call = AsyncClient(client.session.url).estimate(
        LOGITS, one_row, executor=threads, state=states[3], **request
    )
    assert asyncio.run(call).gradient == expected
    assert len({state.text for state in states} - {"new"}) == 1


def test_rows_are_told_while_others_still_run(client, new_asks, threads):
    first = threading.Lock()

    def reward(samples):
        if first.acquire(blocking=False):
            wait_until(lambda: client.tell(new_asks()[0], [], rows=[]).missing == 1, 20)
        return TABLE[samples]

    assert client.estimate(LOGITS, reward, executor=threads, **SEEDED).diagnostics.evaluations == 16


def test_a_task_that_raises_leaves_the_other_rewards_on_its_exception(client):
    evaluated = []

    def reward(samples):
        evaluated.append(samples)
        return {}["missing"] if len(evaluated) == 6 else TABLE[samples]

    with ThreadPoolExecutor(1) as thread, pytest.raises(KeyError) as raised:
        client.estimate(LOGITS, reward, executor=thread, **SEEDED)
    ask, answer = raised.value.ask, raised.value.answer
    assert len(answer["rows"]) == len(evaluated) - 1
    rest = np.setdiff1d(np.arange(16), answer["rows"])
    assert client.tell(ask, **answer).missing == len(rest)
    told = client.tell(ask, TABLE[ask.samples[rest]], rows=rest)
    assert told.gradient == pytest.approx(client.estimate(LOGITS, table=TABLE, **SEEDED).gradient)


def test_an_executor_that_breaks_leaves_the_rewards_of_its_begun_tasks(client):
    class Breaking(ThreadPoolExecutor):
        def submit(self, function, samples):
            if not begun.is_set():
                future = super().submit(function, samples)
                begun.wait(60)
                return future
            raise RuntimeError("broken")

    def reward(samples):
        begun.set()
        time.sleep(0.05)
        return TABLE[samples]

    begun = threading.Event()
    with Breaking(1) as executor, pytest.raises(RuntimeError, match="broken") as raised:
        client.estimate(LOGITS, reward, executor=executor, **SEEDED)
    assert raised.value.answer["rows"].tolist() == [0]
    assert client.tell(raised.value.ask, [], rows=[]).missing == 15


def test_ctrl_c_during_a_task_waits_for_no_other(client):
    def reward(samples):
        if next(calls):
            raise KeyboardInterrupt
        finished.append(released.wait(10))
        return TABLE[samples]

    calls, released, finished = iter(range(99)), threading.Event(), []
    with ThreadPoolExecutor(2) as executor:
        with pytest.raises(KeyboardInterrupt):
            client.estimate(LOGITS, reward, executor=executor, **SEEDED)
        assert not finished
        released.set()


def test_a_refused_row_does_not_stop_the_other_tasks(client, threads):
    table = np.array([1, np.nan, 3])
    with pytest.raises(gradmill.InvalidRequest, match="on_missing") as raised:
        client.estimate(LOGITS, table.take, executor=threads, **SEEDED)
    np.testing.assert_array_equal(raised.value.answer["rewards"], table[raised.value.ask.samples])


def test_late_rows_are_missing(client, threads):
    first, release = threading.Lock(), threading.Event()

    def reward(samples):
        return release.wait(60) if first.acquire(blocking=False) else TABLE[samples]

    options = SEEDED | {"executor": threads, "timeout_s": 2}
    with pytest.raises(gradmill.InvalidRequest, match="on_missing"):
        client.estimate(LOGITS, reward, **options)
    reply = client.estimate(LOGITS, reward, on_missing="drop", **options)
    release.set()
    assert (reply.diagnostics.missing, reply.unbiased) == (1, False)


@pytest.mark.parametrize("spread", [False, True])
@pytest.mark.parametrize(("on_missing", "slope"), [("drop", 1), (0, 0.75)])
def test_a_rewards_own_parameters_get_the_corrected_weights(
    client, threads, spread, on_missing, slope
):
    """Every fourth row fails. The others earn the parameter, whose slope is then known."""
    level, logits = torch.tensor(2.0, requires_grad=True), torch.zeros(3, requires_grad=True)

    def reward(samples):
        return torch.where(torch.arange(len(samples)) % 4 == 0, torch.nan, level)

    options = {"executor": threads, "max_rows": 4} if spread else {}
    step = gradmill.torch.estimate(
        client, logits, reward, on_missing=on_missing, **options, **SEEDED
    )
    step.value.backward()
    assert (step.value.item(), level.grad.item()) == pytest.approx((2 * slope, slope))


def test_a_failed_request_is_resumed_and_a_null_is_not_remembered(client):
    evaluated, state = [], RunState()

    def reward(samples):
        evaluated.append(len(samples))
        return np.full(len(samples), np.nan) if len(evaluated) == 2 else TABLE[samples]

    request = SEEDED | {"estimator": "reinforce", "max_rows": 8}
    with serve_reward(reward) as callback:
        with pytest.raises(gradmill.CallbackFailed) as raised:
            client.estimate(LOGITS, url=callback.url, state=state, **request)
        reply = client.wait(job := client.resume(raised.value.job, state=state))
    assert (evaluated, state.text) == ([8, 8, 8], reply.state)
    assert job.id in [listed.id for listed in client.jobs()]


def test_a_served_function_that_exits_is_a_500_and_an_abandoned_call_is_not_evaluated():
    call = {"id": "a", "problems": [0], "samples": [0], "weights": [1]}
    begun, release = [], threading.Event()

    def reward(samples):
        begun.append(1)
        release.wait(60)
        sys.exit()

    with (
        serve_reward(reward) as server,
        ThreadPoolExecutor(1) as thread,
        httpx.Client(trust_env=False, timeout=60) as http,
    ):
        first = thread.submit(http.post, server.url, json=call)
        wait_until(lambda: begun)
        with pytest.raises(httpx.ReadTimeout):
            http.post(server.url, json=call | {"id": "abandoned"}, timeout=0.2)
        release.set()
        assert first.result().status_code == 500
        assert http.post(server.url, json=call).status_code == 500
    assert len(begun) == 2


def test_finishing_after_a_task_raised_uses_every_row_that_was_paid_for(client):
    calls, second_began = itertools.count(), threading.Event()

    def reward(samples):
        if next(calls) == 0:
            second_began.wait(60)
            raise KeyError
        second_began.set()
        time.sleep(0.05)
        return TABLE[samples]

    with ThreadPoolExecutor(2) as threads, pytest.raises(KeyError) as raised:
        client.estimate(LOGITS, reward, executor=threads, **SEEDED)
    paid = next(calls) - 1
    assert client.tell(raised.value.ask, on_missing="drop").diagnostics.missing == 16 - paid


@pytest.mark.parametrize("format", ["json", "msgpack"])
def test_a_served_infinity_is_an_error_that_names_its_row_and_is_never_dropped(client, format):
    answers = iter([np.ones(8), [1, None, 1, -np.inf, 1, 1, 1, 1]])
    request = SEEDED | {"max_rows": 8, "on_missing": "drop", "format": format}
    with (
        serve_reward(lambda samples: next(answers)) as callback,
        pytest.raises(gradmill.CallbackFailed, match=r"In row 11, rewards\[3\] is -"),
    ):
        client.estimate(LOGITS, url=callback.url, **request)


@pytest.mark.parametrize("form", [np.array, torch.tensor, list])
def test_a_boolean_mask_tells_the_rows_that_it_marks(client, form):
    ask = client.ask(LOGITS, **SEEDED)
    rewards, mask = TABLE[ask.samples], np.arange(len(ask.samples)) % 3 == 1
    with pytest.raises(InvalidRequest, match="mask of 2"):
        client.tell(ask, [1, 2], rows=form([False, True]))
    assert client.tell(ask, rewards[mask], rows=form(mask.tolist())).missing == (~mask).sum()
    done = client.tell(ask.id, rewards[~mask], rows=form((~mask).tolist()))
    assert done.gradient == pytest.approx(client.estimate(LOGITS, TABLE.take, **SEEDED).gradient)


def tell_a_cliff(client, **request):
    """The reward of a standard normal x is x, but beyond 1 its row fails and earns -5."""
    request |= {"distribution": "normal", "batched": True, "differentiable": True, "seed": 7}
    ask = client.ask(np.zeros((400, 1, 2)), samples=8, **request)
    x = ask.points[:, 0]
    reply = client.tell(ask, np.where(x > 1, np.nan, x), np.ones_like(ask.points), on_missing=-5)
    return reply, np.bincount(ask.problems, x > 1) > 0


def test_auto_sees_the_jump_that_a_tell_gives_to_failed_reals(client):
    reply, _ = tell_a_cliff(client)
    exact = np.array([norm.cdf(1) - 6 * norm.pdf(1), -7 * norm.pdf(1)])
    gradients = reply.gradient[:, 0]
    assert reply.unbiased
    assert (abs(gradients.mean(0) - exact) < 5 * sem(gradients)).all()


@pytest.mark.parametrize("estimator", ["pathwise", "go"])
def test_a_pathwise_gradient_over_a_failed_row_claims_nothing(client, estimator):
    reply, failed = tell_a_cliff(client, estimator=estimator)
    assert not reply.unbiased
    assert list(reply.diagnostics.status) == list(np.where(failed, "unresolved", "ok"))
