"""The short version of `benchmarks.limits`, with every limit a thousandth of its default."""

import pytest

from benchmarks import limits as benchmark
from benchmarks.limit_trials import admitted_by_default, trials
from gradmill_protocol.wire.limits import Limits
from tests.support.processes import Api

LIMITS = benchmark.scaled_limits(1024)
NAMES = list(trials(LIMITS, None))


@pytest.fixture(scope="module")
def api(pool):
    with Api(redis_url=pool.redis.url, redis_durable=True, **LIMITS.model_dump()) as started:
        yield started


@pytest.fixture(scope="module")
def reward_url():
    with benchmark.reward_server() as url:
        yield url


def test_every_setting_has_a_trial():
    assert Limits.model_fields.keys() <= set(NAMES)


# Ten thousand repeats do not scale down, and take seconds.
@pytest.mark.parametrize("name", [name for name in NAMES if name != "repeats"])
def test_served_just_under_and_refused_far_over(api, reward_url, name):
    trial = trials(LIMITS, reward_url)[name]
    under, over = (benchmark.send(trial.build(size), api, [api]) for size in trial.sizes())
    assert benchmark.fault_when_served(under) is None
    assert benchmark.fault_when_refused(over, trial.word) is None


@pytest.mark.parametrize("name", ["a million categories", "a million samples of 400,000"])
def test_the_defaults_admit(embedded, name):
    request, check = admitted_by_default(None)[name]()
    answer = benchmark.send(request, embedded, [embedded])
    assert benchmark.fault_when_served(answer, check) is None
