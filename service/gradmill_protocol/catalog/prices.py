"""The time and memory of a piece of work. Lanes, threads, devices and memory budgets read it.

Seconds are those of one CPU core. The rates are fixed, so that every process prices a request
alike. `python -m benchmarks.estimators --only prices` holds them against this machine.
"""

import math
from dataclasses import astuple, dataclass

from msgspec.structs import replace

from gradmill_protocol.catalog import auto_costs, credit_costs, memory
from gradmill_protocol.catalog.costs import MINIBATCH_GROUPS
from gradmill_protocol.catalog.estimators import CATALOG
from gradmill_protocol.catalog.seeds import as_groups, choose_seed_groups
from gradmill_protocol.catalog.workload import Workload, workload_of
from gradmill_protocol.work.estimates import DEFAULT_MAX_ROWS, Ask, Callback, Estimate, Tell
from gradmill_protocol.work.kinds import Compare, FindBest, Suggest, Work
from gradmill_protocol.work.layout import Layout, Policy
from gradmill_protocol.work.plans import BLOCK_ELEMENTS
from gradmill_protocol.work.rollouts import Ppo, Rollouts
from gradmill_protocol.work.terms import Terms

# Work up to this long runs on the event loop: the trip to a thread would be a good part of it.
BRIEF_SECONDS = 0.008
# Work from this long queues apart, so that it does not hold up short requests.
LONG_SECONDS = 0.1

_SECONDS_PER_REQUEST = 5e-4
_SECONDS_PER_PARAMETER = 15e-9
_SECONDS_PER_TABLE_ELEMENT = 5e-9
# Whatever its size, a row has its reward weighed and summed.
_SECONDS_PER_ROW = 25e-9
# A subset's tables are sums of exponentials.
_SECONDS_PER_SUBSET_ELEMENT = 150e-9
# Listing rows for an outside reward, merging their repeats and reading the answers back.
_SECONDS_PER_LISTED_ROW = 300e-9
_SECONDS_PER_LISTED_VALUE = 15e-9
# Most choices are listed as bytes.
_SECONDS_PER_LISTED_CHOICE = 2e-9
_SECONDS_PER_STEP = 25e-9
# A search makes some tens of calls for each variable, however few the problems.
_SECONDS_PER_SEARCHED_VARIABLE = 1e-4
# With `precision`, each round estimates its problem again. Rounds typically grow by this factor, so
# together they cost a few times what the last does.
_SECONDS_PER_ROUND = 2e-3
_GROWTH_OF_ROUNDS = 1.5
_PASSES_OF_ROUNDS = 3

# `catalog/memory.py` has the bytes of one pass. These are for rows that are kept beyond it.
_BYTES_PER_KEPT_ELEMENT = 24
_BYTES_PER_KEPT_LOGIT = 32
# A term is parsed, stored, and spread over the rows.
_BYTES_PER_TERM = 64


@dataclass(slots=True)
class Price:
    seconds: float
    """Of computing. Waiting for a reward is not counted."""
    working_bytes: int
    """Temporaries, held only while a chunk is being computed."""
    held_bytes: int
    """The request and its reply, held from start to end."""
    row_bytes: int = 0
    """The rows that wait for an outside reward."""
    fit_seconds: float = 0.0
    """What needs the rewards. It is part of `seconds`, except that an ask leaves it to its tell."""
    spare_bytes: int = 0
    """The part of `working_bytes` that only some logits or rewards call for. A worker reserves it,
    but no request is refused for it."""

    @property
    def peak_bytes(self) -> int:
        return self.working_bytes + self.held_bytes + self.row_bytes

    @property
    def needed_bytes(self) -> int:
        return self.peak_bytes - self.spare_bytes

    @property
    def brief(self) -> bool:
        return self.seconds <= BRIEF_SECONDS

    @property
    def long(self) -> bool:
        return self.seconds >= LONG_SECONDS

    def add_fit(self, seconds: float) -> None:
        self.seconds += seconds
        self.fit_seconds += seconds


def price_of(work: Work) -> Price:
    match work:
        case Estimate():
            return _of_estimate(work)
        case Ask():
            # Its bytes are those of its tell, which must never be refused.
            price = _of_estimate(work.estimate)
            price.seconds -= price.fit_seconds
            return price
        case Tell():
            size = work.rewards.nbytes + (0 if work.gradients is None else work.gradients.nbytes)
            reading = _SECONDS_PER_REQUEST + len(work.rewards) * _SECONDS_PER_LISTED_ROW
            reading += work.rewards.size * _SECONDS_PER_LISTED_VALUE
            return Price(max(reading, work.seconds), work.peak_bytes, size, 0, work.fit_seconds)
        case Suggest() | FindBest():
            return _of_search(work)
        case Compare():
            return _of_comparison(work)
        case Rollouts():
            steps = max(work.rewards.size, 0 if work.live is None else work.live.size)
            return _of_steps(steps, work.played.policy if work.played else None, passes=1)
        case Ppo():
            passes = 2 + 2 * (work.reference is not None)
            return _of_steps(len(work.advantages), work.played.policy, passes)


def _of_estimate(estimate: Estimate) -> Price:
    if estimate.reward.seeded:
        estimate = as_groups(estimate, choose_seed_groups(estimate), only_shape=True)
    if (study := estimate.study) is None or study.samples is None:
        return _of_draws(estimate)
    price = _of_draws(replace(estimate, samples=max(estimate.samples, 2)))
    seconds, working = auto_costs.study_cost(estimate.policy.layout, study.past_rows)
    price.add_fit(seconds)
    price.working_bytes = max(price.working_bytes, working)
    price.held_bytes += study.samples.nbytes
    return price


def _of_draws(estimate: Estimate) -> Price:
    """Some requests keep their rows, or estimate from them several times."""
    policy, load = estimate.policy, workload_of(estimate)
    price, rows = _of_one_pass(estimate, load), policy.problems * load.rows
    kept = (load.row_elements + 2 * load.rows) * _BYTES_PER_KEPT_ELEMENT
    kept += policy.layout.working_size * _BYTES_PER_KEPT_LOGIT
    if estimate.precision and load.method != "closed_form":
        # Even a request that could end in an enumeration samples on the way there.
        fewer = replace(estimate, samples=max(load.rows - 1, 1))
        sampled = _of_one_pass(fewer, workload_of(fewer))
        drawing = max(each.seconds - each.fit_seconds for each in (price, sampled))
        rounds = policy.problems * (1 + math.log(load.rows, _GROWTH_OF_ROUNDS))
        price.seconds = max(price.seconds, sampled.seconds) * _PASSES_OF_ROUNDS
        price.seconds += rounds * _SECONDS_PER_ROUND
        price.fit_seconds = price.seconds - drawing * _PASSES_OF_ROUNDS
        price.working_bytes = max(price.working_bytes, sampled.working_bytes)
        price.spare_bytes = max(price.spare_bytes, sampled.spare_bytes)
        price.held_bytes += policy.problems * kept
    elif estimate.reward.on_missing == "drop":
        # One problem's rows, and the weights of all.
        price.held_bytes += kept + 24 * rows
    if estimate.reward.per_example:
        # Each group of examples has moments of its own, which take a few numbers for each logit.
        logits = min(policy.logits.size, BLOCK_ELEMENTS + policy.layout.parameters)
        price.add_fit(price.seconds * MINIBATCH_GROUPS)
        price.working_bytes += MINIBATCH_GROUPS * 32 * logits
        price.row_bytes += MINIBATCH_GROUPS * 16 * min(rows, 2 * BLOCK_ELEMENTS)
    return price


def _of_one_pass(estimate: Estimate, load: Workload) -> Price:
    layout, reward, sampled = estimate.policy.layout, estimate.reward, load.method == "sampling"
    each = load.seconds + _distribution_seconds(layout) + load.rows * _SECONDS_PER_ROW
    each += load.table_elements * _SECONDS_PER_TABLE_ELEMENT
    if not reward.is_table:
        rate = _SECONDS_PER_LISTED_CHOICE if layout.family.is_choice else _SECONDS_PER_LISTED_VALUE
        each += load.rows * (_SECONDS_PER_LISTED_ROW + layout.variables * rate)
    seconds = _SECONDS_PER_REQUEST + estimate.policy.problems * each
    if sampled and CATALOG[estimate.estimator].without_replacement:
        seconds += layout.variables * _SECONDS_PER_SEARCHED_VARIABLE
    fits = sampled and estimate.estimator == "auto"
    draws, fit, chunk, spare = auto_costs.upper_bound(estimate) if fits else auto_costs.Overhead()
    working, held, rows = memory.memory_of(estimate, load, chunk)
    price = Price(seconds + draws + fit, working + spare, held, rows, fit, spare)
    if reward.terms:
        _add_terms(price, estimate, reward.terms, load.rows, credited=fits)
    if fits and (name := auto_costs.gradient_estimator(estimate)):
        other = replace(estimate, estimator=name)
        return Price(*map(max, astuple(price), astuple(_of_one_pass(other, workload_of(other)))))
    return price


def _add_terms(price: Price, estimate: Estimate, terms: Terms, rows: int, credited: bool) -> None:
    """Reading and holding them, and with `auto` crediting them."""
    held = values = estimate.policy.problems * rows * terms.count
    if isinstance(reward := estimate.reward, Callback):
        fitting = memory.MAX_CALL_BYTES // memory.JSON_BYTES_PER_GRADIENT
        a_call = min(terms.count * (reward.max_rows or DEFAULT_MAX_ROWS), fitting)
        held = min(values, BLOCK_ELEMENTS + reward.concurrency * a_call)
    seconds, chunk = credit_costs.upper_bound(estimate, terms) if credited else (0.0, 0)
    price.add_fit(seconds + values * _SECONDS_PER_LISTED_VALUE)
    price.row_bytes += chunk + held * _BYTES_PER_TERM


def _distribution_seconds(layout: Layout) -> float:
    """For one problem, however many rows are drawn."""
    return sum(
        part.layout.working_size
        * (_SECONDS_PER_SUBSET_ELEMENT if part.layout.family.is_subset else _SECONDS_PER_PARAMETER)
        for part in layout.parts
    )


def _of_comparison(compare: Compare) -> Price:
    """One estimate runs at a time, while every contender keeps its mean gradient."""
    prices = [
        _of_estimate(replace(compare.estimate, estimator=name, options=options))
        for name, options in compare.contenders
    ]
    largest = max(prices, key=lambda price: price.peak_bytes)
    largest.seconds = compare.repeats * sum(price.seconds for price in prices)
    largest.held_bytes += 8 * compare.estimate.policy.logits.size * (len(prices) + 1)
    return largest


def _of_steps(steps: int, policy: Policy | None, passes: int) -> Price:
    """Rollouts and PPO. `passes` counts those over the logits: score, entropy and KL."""
    each = policy.layout.working_size if policy else 0
    one_pass = _distribution_seconds(policy.layout) if policy else 0.0
    seconds = steps * (_SECONDS_PER_STEP + passes * one_pass)
    working = (min(steps * (1 + each), BLOCK_ELEMENTS) + each) * memory.BYTES_PER_BLOCK_ELEMENT
    held = 64 * steps + (2 + (passes + 1) // 2) * (policy.logits.nbytes if policy else 0)
    return Price(_SECONDS_PER_REQUEST + seconds, passes * working, held)


def _of_search(work: Suggest | FindBest) -> Price:
    """A model of at most some hundred rows is made for each group of 32 suggestions."""
    models = 1 + work.count // 16 if isinstance(work, Suggest) else 6
    pairs = min(work.rows + 64 * models, 320) ** 2
    passes = work.variables / 64 + 2 * work.uneven_variables
    seconds = models * (2e-3 + pairs * (4e-8 + 3e-9 * passes))
    seconds += work.rows * (3e-7 + 2e-9 * work.variables)
    working = 2**25 + 2**19 * work.uneven_variables + 2 * work.rows * (work.variables + 32)
    return Price(seconds, working, 0)
