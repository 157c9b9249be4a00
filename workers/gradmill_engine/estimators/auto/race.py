"""Distinct outcomes: outcome x arrives at time E / p(x), with E exponential, and the first N win.

Plain draws at the times of a Poisson process are such a race, and that is by far the quickest way
to run it. Where they keep repeating, a beam search runs the rest of it. Waits have no memory, so
the switch may come at any time, and changes nothing about the distribution of the result.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from gradmill_engine.backend.arrays import TINY, Backend, BackendArray, as_numpy, as_tensor
from gradmill_engine.backend.hashing import first_occurrences, hash_rows
from gradmill_engine.distributions import Bernoulli, Choices, Subset
from gradmill_engine.estimators.auto.weighted_sample import WeightedSample
from gradmill_engine.estimators.parts.race import race_subsets, run_race
from gradmill_engine.interface import Context
from gradmill_engine.randomness import Noise

# A beam search costs about as much as this many plain draws for each row and category.
_DRAWS_PER_BEAM_ENTRY = 6
_MOST_VALUES_AT_ONCE = 2**22


class Arrivals(NamedTuple):
    """In order of time. A place that no outcome has taken has an infinite time."""

    samples: BackendArray
    """[B, N, D]."""
    hashes: BackendArray
    log_times: BackendArray


def raced_in(context: Context) -> Choices | Subset:
    return context.distribution if isinstance(context.distribution, Subset) else context.choices


def race(policy: Choices | Subset, noise: Noise, rows: int) -> WeightedSample:
    samples, _, log_times = _first_arrivals(policy, noise, rows + 1)
    return _weigh_arrivals(policy, samples, log_times)


def continue_race(
    policy: Choices | Subset, noise: Noise, earlier: WeightedSample, rows: int
) -> WeightedSample:
    """The first `rows` of a race that began with `earlier`.

    Waits have no memory, so the other outcomes arrive as in a new race, shifted so that the first
    of them comes at the earlier cutoff.
    """
    backend, xp, count = policy.backend, policy.backend.xp, earlier.samples.shape[1]
    fresh = _first_arrivals(policy, noise, rows + 1)
    # Of the earlier times, it only matters that they were finite.
    samples = earlier.samples.to(as_tensor(fresh.samples).dtype)
    known = _arrivals(samples, backend.zeros(earlier.exact_mass.shape), backend)
    hashes = xp.concatenate([known.hashes, fresh.hashes], 1)
    is_new = first_occurrences(hashes, backend)[:, count:] & xp.isfinite(fresh.log_times)
    added = _first(fresh, is_new, rows + 1 - count, backend)
    waits = added.log_times
    delays = waits + xp.log(-xp.expm1(waits[:, :1] - waits))
    later = xp.logaddexp(xp.log(backend.view(earlier.effective_draws))[:, None], delays)
    added = added._replace(log_times=xp.where(waits < math.inf, later, math.inf))
    every = _joined(known, added, backend)
    return _weigh_arrivals(policy, every.samples, every.log_times)


def _weigh_arrivals(
    policy: Choices | Subset, samples: BackendArray, log_times: BackendArray
) -> WeightedSample:
    """Given the others' times, x is in with chance π = 1 − exp(−p τ), where the cutoff τ is the
    time of the last arrival, which is not evaluated.

    In or out, x is then predicted from the first N − 1 of the others, so h omits the last row.
    Where the outcomes run out, spare rows list the first outcome, and weigh nothing.
    """
    backend, xp = policy.backend, policy.backend.xp
    real, log_cutoff = log_times[:, :-1] < math.inf, log_times[:, -1:]
    drawn = as_tensor(backend.pick(samples, backend.arange(real.shape[1]) * real))
    log_probs = xp.where(real, _log_probs(policy, drawn), -math.inf)
    rate = xp.exp(log_probs + log_cutoff).clip(TINY, 1e3)
    # p / π − p, written so that it holds when p underflows and when τ is infinite.
    sampled = xp.where(log_probs > -math.inf, xp.exp(-log_cutoff) * rate / xp.expm1(rate), 0.0)
    exact, omitted = xp.exp(log_probs), backend.zeros(log_probs.shape)
    omitted[:, -1] = 1
    figures = exact, sampled, omitted, sampled * (exact + sampled), xp.exp(log_cutoff[:, 0])
    return WeightedSample(drawn, *map(as_tensor, figures))


def _first_arrivals(policy: Choices | Subset, noise: Noise, wanted: int) -> Arrivals:
    """No block of noise may change another's result. So each decides for itself how to go on, among
    rounds whose sizes follow from the layout alone, and each round has a stream of its own."""
    backend, xp = policy.backend, policy.backend.xp
    variables, categories = policy.layout.variables, policy.layout.categories
    beam_entries = categories * (wanted if variables > 1 else 1)
    largest = min(8 * (wanted + beam_entries // variables), _MOST_VALUES_AT_ONCE // variables)
    largest, found = max(largest, 2 * wanted), None
    now = count = backend.zeros((policy.problems, 1))
    needed, allowed = (
        np.full(now.shape, n) for n in (2 * wanted, _DRAWS_PER_BEAM_ENTRY * beam_entries)
    )
    for number in itertools.count():
        if not (drawing := (needed > 0) & (needed <= allowed)).any():
            break
        draws = min(wanted * 2**number // 4, largest) if number else 2 * wanted
        if number and draws < largest and not (drawing := drawing & (1.5 * needed <= draws)).any():
            continue
        stream, taking = noise.stream(number) if number else noise, backend.from_host(drawing)
        samples = policy.sample_compactly(stream, draws)
        times = backend.view(stream.exponential(draws))[:, 0].cumsum(1) + now
        later = _arrivals(samples, xp.where(taking, xp.log(times), math.inf), backend)
        found, before = _first_distinct(found, later, wanted, backend), count
        count = backend.astype(xp.isfinite(found.log_times), "float64").sum(1)[:, None]
        if count.min() == wanted:
            return found
        # New outcomes only get rarer, so this many more draws are needed at the least.
        least = as_numpy((wanted - count) * draws / (count - before).clip(0.5, None))
        needed = np.where(drawing, noise.largest_in_blocks(least), needed)
        now, allowed = xp.where(taking, times[:, -1:], now), allowed - draws * drawing
    samples, waits = _search(policy, noise, wanted)
    later = _arrivals(samples, xp.logaddexp(xp.log(now), backend.view(waits)), backend)
    return _first_distinct(found, later, wanted, backend)


def _search(policy: Choices | Subset, noise: Noise, wanted: int) -> tuple[Tensor, Tensor]:
    if isinstance(policy, Subset):
        return race_subsets(policy, noise, wanted)
    rest = run_race(policy.categorical.log_probs, noise, wanted)
    log_times = torch.where(rest.log_probs > -torch.inf, rest.log_times, torch.inf)
    samples = rest.samples[:, 0]
    return samples.byte() if isinstance(policy, Bernoulli) else samples, log_times[:, 0]


def _arrivals(samples: Tensor, log_times: BackendArray, backend: Backend) -> Arrivals:
    # The only samples that are floats are a subset's, which are bits.
    return Arrivals(backend.view(samples), hash_rows(samples, backend, bits=True), log_times)


def _joined(earlier: Arrivals, later: Arrivals, backend: Backend) -> Arrivals:
    return Arrivals(*(backend.xp.concatenate(pair, 1) for pair in zip(earlier, later, strict=True)))


def _first_distinct(
    earlier: Arrivals | None, later: Arrivals, wanted: int, backend: Backend
) -> Arrivals:
    every = later if earlier is None else _joined(earlier, later, backend)
    # An empty place must not hide a later arrival of whichever outcome it lists.
    hashes = backend.xp.where(every.log_times < math.inf, every.hashes, every.hashes[:, :1])
    return _first(every, first_occurrences(hashes, backend), wanted, backend)


def _first(arrivals: Arrivals, counted: BackendArray, wanted: int, backend: Backend) -> Arrivals:
    """The first `wanted` of those that are `counted` [B, N], and then empty places."""
    counts, ranks = counted.cumsum(1), backend.arange(wanted)
    # Each counted arrival writes its number at its rank, and the others write past the end.
    rows = backend.zeros((len(counts), wanted + 1), "int64")
    slots = backend.xp.where(counted & (counts <= wanted), counts - 1, wanted)
    rows[backend.places(slots)] = backend.arange(counts.shape[1])
    places = backend.places(rows[:, :wanted])
    samples, hashes, log_times = (each[places] for each in arrivals)
    return Arrivals(samples, hashes, backend.xp.where(ranks < counts[:, -1:], log_times, math.inf))


def _log_probs(policy: Choices | Subset, samples: Tensor) -> BackendArray:
    view = policy.backend.view
    if isinstance(policy, Subset):
        return view(policy.log_prob(samples))
    if not isinstance(policy, Bernoulli):
        return view(policy.lookup(policy.probs, samples).log_().sum(2))
    sizes, flips = policy.logits.abs(), (samples ^ policy.mode_byte[:, None]).double()
    at_mode = view(logsigmoid(sizes)).sum(1)[:, None]
    return at_mode - (view(flips) @ view(sizes)[..., None])[..., 0]
