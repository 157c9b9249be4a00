import itertools

import numpy as np
import pytest
import torch

from benchmarks.real import Task
from benchmarks.studies import measuring, ours
from gradmill_engine import Search
from gradmill_engine.search import evidence as selection
from gradmill_engine.search.choice import choose
from gradmill_engine.search.evidence import of_failures, of_rewards
from gradmill_engine.search.kernel import Kernel
from gradmill_engine.search.model import NOISE, PRIOR_VARIANCES, fit_variances
from gradmill_protocol.studies.rows import Definition
from gradmill_protocol.studies.study import Suggested
from tests.support.studies import add, search, study_of

torch.set_num_threads(1)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def distinct(samples):
    return len(np.unique(samples, axis=0))


@pytest.mark.parametrize("sizes", [(2,) * 70, (3,) * 5, (2, 1, 300, 4, 4)])
def test_the_kernel_is_the_mean_product_of_different_variables(sizes, rng):
    kernel = Kernel(Definition(sizes, True, (False,) * len(sizes)))
    samples = rng.integers(sizes, size=(6, len(sizes)))
    samples[1, 1:] = samples[0, 1:]
    free = np.array(sizes) > 1
    same = (samples[:, None] == samples)[..., free]
    m = np.where(same, 1, -1 / (np.array(sizes)[free] - 1))
    coded = kernel.encode(samples)
    parts = kernel.parts(coded, coded)
    for order in (1, 2, 3):
        subsets = list(itertools.combinations(range(free.sum()), order))
        assert parts[order - 1] == pytest.approx(m[..., subsets].prod(-1).mean(-1))
    total = kernel.between(coded, coded, PRIOR_VARIANCES)
    assert total == pytest.approx(np.tensordot(PRIOR_VARIANCES[:5], parts, 1))
    assert kernel.diagonal(coded, PRIOR_VARIANCES) == pytest.approx(total.diagonal())


@pytest.mark.parametrize("size", [3, 13, 500])
def test_the_kernel_of_an_ordered_variable_is_positive(size):
    kernel = Kernel(Definition((size,), True, (True,)))
    coded = kernel.encode(np.arange(size)[:, None])
    singles = kernel.parts(coded, coded)[0]
    assert np.linalg.eigvalsh(singles).min() > -1e-9
    assert (np.diff(singles[0]) < 0).all()


def test_an_additive_reward_is_solved_in_a_few_rows_a_variable(rng):
    study, slopes = study_of([2] * 20), rng.normal(size=20)
    search(study, lambda x: x @ slopes, 60, rng)
    assert study.rows.highest().sample.tolist() == (slopes > 0).tolist()


def test_a_study_beats_tuned_rloo_on_an_unseen_problem():
    instances = range(500, 504)
    rloo = measuring.rival_scores("maxcut50", "rloo", instances, budgets=(100,))
    study = measuring.study_scores("maxcut50", instances, [rloo])
    assert measuring.savings(study, rloo, (100,))[0] > 1.5


def test_order_is_used(rng):
    def distance_left(ordered):
        study, target = study_of([50] * 4, ordered=ordered), [10, 20, 33, 45]
        search(study, lambda x: -np.square(x - target).sum(1), 60, rng)
        return -study.rows.highest().reward

    assert distance_left(True) <= 6 < distance_left(False)


@pytest.mark.parametrize(("sizes", "count"), [((3, 1, 4, 5), 7), ((2,) * 9, 100), ((1,), 3)])
def test_a_deterministic_study_offers_each_outcome_once_and_then_none(sizes, count, rng):
    study, outcomes = study_of(sizes), np.prod(sizes)
    searcher, offered = Search(study.definition), []
    while len(samples := searcher.suggest(study.rows, study.pending(0), count, rng)):
        assert len(samples) == min(count, outcomes - len(offered))
        offered += samples.tolist()
        # One row stays pending, and one fails.
        study.apply(Suggested(samples, 1))
        add(study, samples[1:], np.where(np.arange(len(samples[1:])), samples[1:].sum(1), np.nan))
    assert len(offered) == distinct(offered) == outcomes


def test_a_noisy_study_repeats_rows_only_once_all_are_pending(rng):
    study = study_of([3], deterministic=False, samples=[[0], [1], [2], [0]], rewards=[1, 2, 3, 0])
    samples = Search(study.definition).suggest(study.rows, study.pending(0), 7, rng)
    assert len(samples) == 7
    assert distinct(samples[:3]) == 3


def test_a_value_that_always_fails_is_avoided(rng):
    study, slopes = study_of([2] * 16), np.abs(rng.normal(size=16)) + 0.1
    search(study, lambda x: np.where(x[:, 3], np.nan, x @ slopes), 70, rng)
    assert study.rows.highest().reward == pytest.approx(slopes.sum() - slopes[3])
    assert study.counts()["failed"] <= 15


@pytest.mark.parametrize(("scale", "offset"), [(1e-60, 0), (1e90, 0), (1, 1e9)])
def test_the_units_of_the_reward_do_not_matter(scale, offset, rng):
    study, slopes = study_of([2] * 10), rng.normal(size=10)
    search(study, lambda x: offset + scale * (x @ slopes), 36, rng, count=2)
    assert study.rows.highest().sample.tolist() == (slopes > 0).tolist()


def test_a_huge_penalty_does_not_blind_the_search(rng):
    study, slopes = study_of([2] * 16), np.abs(rng.normal(size=16)) + 0.1
    search(study, lambda x: np.where(x[:, 0] & x[:, 1], -1e9, x @ slopes), 90, rng)
    # There are two peaks: with either of the first two bits, and all the others.
    assert study.rows.highest().sample.tolist() in ([0, 1] + [1] * 14, [1, 0] + [1] * 14)


def test_noise_is_fitted(rng):
    samples, slopes = rng.integers(2, size=(150, 16)), rng.normal(size=16)

    def fitted(deviation):
        rewards = samples @ slopes / np.linalg.norm(slopes / 2) + rng.normal(0, deviation, 150)
        rows = study_of([2] * 16, deterministic=False, samples=samples, rewards=rewards).rows
        known = of_rewards(rows, np.arange(len(rows.outcomes)))
        return fit_variances(Kernel(rows.definition), known)[NOISE]

    assert 2 * fitted(0.02) < PRIOR_VARIANCES[NOISE] < fitted(2.0) / 2


def test_a_noisy_best_is_not_the_luckiest_draw_and_its_interval_holds(rng):
    misses, luck = [], []
    for _ in range(40):
        study = study_of([2] * 8, deterministic=False)
        searcher = search(study, lambda x: x.sum(1) + rng.normal(size=len(x)), 48, rng, count=8)
        best = searcher.best(study.rows)
        misses.append(abs(best.reward - best.sample.sum()) / best.interval)
        luck.append((study.rows.highest().reward - best.sample.sum()) / best.interval)
    # At a true rate of 95%, 8 misses of 40 have a chance under 0.001.
    assert (np.array(misses) > 1).sum() < 8
    assert np.median(luck) > 1


def test_equal_noisy_rewards_give_no_interval():
    study = study_of([2, 2], deterministic=False, samples=[[0, 1]] * 6, rewards=[1] * 6)
    assert Search(study.definition).best(study.rows)[1:] == (1, None)


def test_a_stuck_search_starts_afresh(monkeypatch):
    def two_peaks(x):
        """A low peak at all zeros and a high one at all ones, each with half of the rows."""
        ones = x.sum(1)
        return np.where(ones <= 12, 12 - ones, 2 * (ones - 12)).astype(float)

    def highest():
        start = np.eye(25, 24, dtype=int)
        study = study_of([2] * 24, samples=start, rewards=two_peaks(start))
        search(study, two_peaks, 640, np.random.default_rng(0), count=8)
        return study.rows.highest().reward

    assert highest() == 24
    monkeypatch.setattr(selection, "_LEAST_PATIENCE", 10**6)
    assert highest() == 12


@pytest.mark.parametrize("deterministic", [True, False])
def test_thousands_of_logged_rows_lead_to_better_ones(deterministic, rng):
    samples, slopes = rng.integers(2, size=(5000, 40)), rng.normal(size=40)
    rewards = samples @ slopes
    study = study_of([2] * 40, deterministic=deterministic, samples=samples, rewards=rewards)
    assert selection.since_last_restart(study.rows).all()
    suggested = Search(study.definition).suggest(study.rows, study.pending(0), 4, rng)
    assert (suggested @ slopes).max() > rewards.max()


def test_what_a_search_keeps_changes_no_suggestion(rng):
    study = study_of([3] * 8, deterministic=False)
    used = search(study, lambda x: x.sum(1) + rng.normal(size=len(x)), 40, rng, count=4)
    first, second = (
        searcher.suggest(study.rows, study.pending(0), 3, np.random.default_rng(1))
        for searcher in (used, Search(study.definition))
    )
    assert first.tolist() == second.tolist()


def test_a_faint_signal_is_fitted_as_one(rng):
    def noise(**options):
        """The noise has nine times the variance of the reward."""
        samples, slopes = rng.integers(2, size=(192, 40)), rng.normal(size=40)
        rewards = samples @ slopes / np.linalg.norm(slopes / 2) + rng.normal(0, 3, 192)
        rows = study_of([2] * 40, deterministic=False, samples=samples, rewards=rewards).rows
        known = of_rewards(rows, np.arange(len(rows.outcomes)))
        return fit_variances(Kernel(rows.definition), known, **options)[NOISE]

    anchored, free = (np.median([noise(fit_signal=on) for _ in range(15)]) for on in (0, 1))
    assert abs(np.log(free / 9)) < abs(np.log(anchored / 9))


def test_heavy_noise_is_overcome_with_many_rows(rng):
    """The noise has four times the variance of the reward, whose highest value is 1."""
    found = []
    for _ in range(6):
        study, slopes = study_of([2] * 64, deterministic=False), rng.choice([-1, 1], 64) / 64

        def reward(x, slopes=slopes):
            return (2.0 * x - 1) @ slopes

        searcher = search(study, lambda x: reward(x) + rng.normal(0, 0.25, len(x)), 480, rng, 12)
        found.append(reward(searcher.best(study.rows).sample))
    # A search with the short steps that suit a deterministic reward gets about a half.
    assert np.mean(found) > 0.6


def test_a_noisy_kernel_lets_adjacent_bits_share_their_effects(rng):
    sizes = (2,) * 9 + (3, 2, 2)
    kernel = Kernel(Definition(sizes, False, (False,) * len(sizes)))
    samples = rng.integers(sizes, size=(200, len(sizes)))
    coded = kernel.encode(samples)
    parts = kernel.parts(coded, coded)
    signs, firsts = 2.0 * samples - 1, np.array([*range(8), 10])
    shifted = signs[:, firsts] @ signs[:, firsts + 1].T / len(sizes)
    assert parts[4] == pytest.approx(parts[0] + (shifted + shifted.T) / 2)
    assert np.linalg.eigvalsh(parts[4]).min() > -1e-9
    total = np.tensordot(PRIOR_VARIANCES[:5], parts, 1)
    assert kernel.gram(coded, PRIOR_VARIANCES) == pytest.approx(total)
    assert kernel.diagonal(coded, PRIOR_VARIANCES) == pytest.approx(total.diagonal())


def test_a_noisy_search_guesses_an_untried_bit_from_those_beside_it(rng):
    """No row so far has set the bits 3, 9, 15 or 21, so only their neighbours speak of them."""
    slopes, untried = np.repeat([1, -1, 1, -1], 6), [3, 9, 15, 21]
    samples = rng.integers(2, size=(99, 24))
    samples[:, untried] = 0
    rewards = samples @ slopes + rng.normal(0, 0.5, len(samples))
    study = study_of([2] * 24, deterministic=False, samples=samples, rewards=rewards)
    (hundredth,) = Search(study.definition).suggest(study.rows, study.pending(0), 1, rng)
    assert hundredth.tolist() == (slopes > 0).tolist()


@pytest.mark.parametrize("evaluations", [8, 10, 21])
def test_eight_workers_are_charged_for_the_rows_that_are_still_running(
    evaluations, rng, monkeypatch
):
    scored, best = {}, Search.best

    def recorded(searcher, rows):
        scored[len(rows)] = rows.rewards.max()
        return best(searcher, rows)

    monkeypatch.setattr(Search, "best", recorded)
    scores = ours.search(Task("ones", (2,) * 20, (False,) * 20, np.sum), rng, workers=8)
    assert list(itertools.islice(scores, evaluations))[-1] == scored[evaluations]


def test_a_huge_penalty_blinds_neither_a_noisy_search_nor_its_best(rng):
    def mean(x):
        return np.where(x[:, 0] & x[:, 1], -1e9, x.sum(1))

    found = []
    for _ in range(8):
        study = study_of([2] * 12, deterministic=False)
        searcher = search(study, lambda x: mean(x) + rng.normal(0, 0.3, len(x)), 80, rng, count=4)
        best = searcher.best(study.rows)
        found.append(true := mean(best.sample[None])[0])
        assert abs(best.reward - true) < 2 * best.interval < 4
    # The highest mean is 11, and a random row that escapes the penalty has under 6.
    assert np.mean(found) > 9.5


def test_rare_losses_count_in_full_where_no_row_is_repeated(rng):
    """The first bit usually earns 2, but costs 8 on average."""
    harmful = []
    for _ in range(8):
        x = rng.integers(2, size=(700, 20))
        rewards = 0.3 * x[:, 1:].sum(1) + x[:, 0] * (2 - 50 * (rng.random(len(x)) < 0.2))
        study = study_of([2] * 20, deterministic=False, samples=x, rewards=rewards)
        harmful.append(Search(study.definition).best(study.rows).sample[0])
    assert sum(harmful) <= 3


@pytest.mark.parametrize(
    ("repeats", "to_repeat", "lowest"),
    [
        ([], [[0]], -1000),
        ([-1000] * 2, [[0]], -1000),
        ([-1000] * 3, [], -1),
        ([-1000] * 3 + [3], [], -1000),
        ([3], [], -1000),
    ],
)
def test_an_outlier_is_cut_short_only_once_it_has_always_come_back(repeats, to_repeat, lowest):
    samples = [[0]] + [[1], [2], [3], [4]] * 3 + [[0]] * len(repeats)
    rewards = [-1000] + [2, 3, 4, 5] * 3
    rows = study_of([5], deterministic=False, samples=samples, rewards=rewards + repeats).rows
    assert selection.to_repeat(rows).tolist() == to_repeat
    assert selection.clipped(rows).rewards.min() == lowest


def test_the_last_row_of_a_search_is_chosen_for_its_reward(rng):
    gains = []
    for _ in range(24):
        study = study_of([2] * 24, deterministic=False)
        searcher = search(study, lambda x: x.sum(1) + rng.normal(0, 2, len(x)), 96, rng, count=8)
        last, earlier = (
            searcher.suggest(study.rows, study.pending(0), 4, rng, remaining).sum(1).mean()
            for remaining in (0, 50)
        )
        gains.append(last - earlier)
    assert np.mean(gains) > 3 * np.std(gains, ddof=1) / np.sqrt(len(gains))


@pytest.mark.parametrize(
    ("rows", "pending", "count", "remaining", "finals"),
    [
        (20, 0, 1, 1, 0),
        (20, 0, 1, 0, 1),
        (20, 7, 1, 8, 0),
        (20, 7, 1, 7, 1),
        (20, 0, 8, 8, 0),
        (20, 0, 8, 3, 5),
        (20, 500, 1, 100, 0),
        (28, 0, 1, None, 0),
        (29, 0, 1, None, 1),
        (29, 0, 1, 50, 0),
        (99, 0, 1, 50, 1),
    ],
)
def test_which_rows_are_final(rows, pending, count, remaining, finals, rng, monkeypatch):
    asked, samples = [], rng.integers(2, size=(rows, 40))
    study = study_of([2] * 40, deterministic=False, samples=samples, rewards=samples.sum(1))

    def recorded(*arguments, final):
        asked.extend([final] * len(chosen := choose(*arguments, final=final)))
        return chosen

    monkeypatch.setattr("gradmill_engine.search.search.choose", recorded)
    running = rng.integers(2, size=(pending, 40), dtype=np.uint8)
    Search(study.definition).suggest(study.rows, running, count, rng, remaining)
    assert (len(asked), sum(asked)) == (count, finals)


def test_a_failure_that_a_reward_has_replaced_is_not_avoided(rng):
    samples, rewards = [[0], [1], [2], [3]] * 3, [5, 0, 1, 2] * 3
    study = study_of([4], deterministic=False, samples=[[0]] * 3, rewards=[np.nan] * 3)
    add(study, samples, rewards)
    assert of_failures(study.rows, np.zeros(1), 4).means.tolist() == [0] * 4
    assert Search(study.definition).suggest(study.rows, study.pending(0), 1, rng, 0) == [[0]]


def test_a_failure_that_was_replaced_after_the_last_fit_does_not_break_the_search(rng):
    samples = np.unique(rng.integers(2, size=(40, 12)), axis=0)[:20]
    rewards = np.where(np.arange(20) < 2, np.nan, samples.sum(1))
    study = study_of([2] * 12, samples=samples, rewards=rewards)
    add(study, samples[:1], [3])
    assert np.isfinite(of_failures(study.rows.first(19), samples[0], 99).means).all()
    assert len(Search(study.definition).suggest(study.rows, study.pending(0), 2, rng)) == 2


@pytest.mark.parametrize("deterministic", [True, False])
def test_none_serves_a_constraint_as_well_as_a_penalty(deterministic, rng):
    """Under 2% of the rows meet the constraint."""

    def shortfall(penalty, start, target):
        def reward(x):
            return np.where((np.diff(x) >= 0).all(1), -np.abs(x - target).sum(1), penalty)

        fields = {"deterministic": deterministic, "ordered": True}
        study = study_of([12] * 5, **fields, samples=[start], rewards=reward(start[None]))
        return -reward(search(study, reward, 60, rng).best(study.rows).sample[None].astype(int))

    instances = np.sort(rng.integers(12, size=(4, 2, 5)))
    with_none, with_penalty = (
        np.mean([shortfall(p, *i) for i in instances]) for p in (np.nan, -1e3)
    )
    assert with_none <= with_penalty


@pytest.mark.parametrize(("failures", "best"), [((9, 0), 1), ((1, 0), 0), ((3, 20), 0)])
def test_a_noisy_best_is_no_row_that_fails_more_than_others(failures, best):
    study = study_of([2], deterministic=False, samples=[[0]] + [[1]] * 10, rewards=[1] + [0.9] * 10)
    add(study, np.repeat([[0], [1]], failures, 0), [np.nan] * sum(failures))
    assert Search(study.definition).best(study.rows).sample == [best]


def test_the_only_row_with_a_reward_is_the_best_however_often_it_fails():
    study = study_of([2], deterministic=False, samples=[[1]] * 10, rewards=[1] + [np.nan] * 9)
    assert Search(study.definition).best(study.rows).sample == [1]
