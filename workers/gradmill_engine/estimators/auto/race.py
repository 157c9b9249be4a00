"""Distinct outcomes: outcome x arrives at time E / p(x), with E exponential, and the first N win.

Plain draws at the times of a Poisson process are such a race, and that is by far the quickest way
to run it. Where they keep repeating, a beam search runs the rest of it. Waits have no memory, so
the switch may come at any time, and changes nothing about the distribution of the result.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from gradmill_engine.distributions import Bernoulli, Subset
from gradmill_engine.estimators.auto.draws import Choices, Draws
from gradmill_engine.estimators.auto.repeats import first_occurrences, hash_rows
from gradmill_engine.estimators.parts.race import race_subsets, run_race
from gradmill_engine.randomness.noise import Noise
from gradmill_engine.surrogates.designs.base import take_rows

# A beam search costs about as much as this many plain draws for each row and category.
_DRAWS_PER_BEAM_ENTRY = 6
_MOST_VALUES_AT_ONCE = 2**22
_TINY = 1e-300


class Arrivals(NamedTuple):
    """In order of time. A place that no outcome has taken has an infinite time."""

    samples: Tensor
    """[B, N, D]."""
    hashes: Tensor
    log_times: Tensor


def race(policy: Choices | Subset, noise: Noise, rows: int) -> Draws:
    samples, _, log_times = first_arrivals(policy, noise, rows + 1)
    return _weigh_arrivals(policy, samples, log_times)


def continue_race(policy: Choices | Subset, noise: Noise, earlier: Draws, rows: int) -> Draws:
    """The first `rows` of a race that began with `earlier`.

    Waits have no memory, so the other outcomes arrive as in a new race, shifted so that the first
    of them comes at the earlier cutoff.
    """
    count, fresh = earlier.samples.shape[1], first_arrivals(policy, noise, rows + 1)
    hashes = torch.cat([hash_rows(earlier.samples), fresh.hashes], 1)
    is_new = first_occurrences(hashes)[:, count:] & fresh.log_times.isfinite()
    places = (~is_new).byte().argsort(dim=1, stable=True)[:, : rows + 1 - count]
    waits = fresh.log_times.gather(1, places)
    delays = waits + torch.log(-torch.expm1(waits[:, :1] - waits))
    later = torch.logaddexp(earlier.effort.log()[:, None], delays)
    later = torch.where(is_new.gather(1, places), later, torch.inf)
    samples = torch.cat([earlier.samples, take_rows(fresh.samples, places)], 1)
    # Of the earlier times, it only matters that they were finite.
    return _weigh_arrivals(policy, samples, torch.cat([torch.zeros_like(earlier.own), later], 1))


def _weigh_arrivals(policy: Choices | Subset, samples: Tensor, log_times: Tensor) -> Draws:
    """The last arrival only sets the cutoff."""
    real = log_times[:, :-1] < torch.inf
    samples = torch.where(real[..., None], samples[:, :-1], samples[:, :1])
    log_probs = torch.where(real, _log_probs(policy, samples), -torch.inf)
    return weigh_race(samples, log_probs, log_times[:, -1:])


def weigh_race(samples: Tensor, log_probs: Tensor, log_cutoff: Tensor) -> Draws:
    """Given the others' times, x is in with chance π = 1 − exp(−p τ), where τ [B, 1] is the time
    of the first outcome that is not.

    In or out, x is then predicted from the first N − 1 of the others, so h omits the last arrival.
    Where the outcomes run out, spare rows have a log-probability of −inf, and weigh nothing.
    """
    real = log_probs > -torch.inf
    rate = (log_probs + log_cutoff).exp().clamp_(_TINY, 1e3)
    # p / π − p, written so that it holds when p underflows and when τ is infinite.
    others = torch.where(real, (-log_cutoff).exp() * rate / torch.expm1(rate), 0.0)
    own = log_probs.exp()
    omitted = torch.zeros_like(own)
    omitted[:, -1] = 1
    return Draws(samples, own, others, omitted, others * (own + others), log_cutoff[:, 0].exp())


def first_arrivals(policy: Choices | Subset, noise: Noise, wanted: int) -> Arrivals:
    variables, categories = policy.layout.variables, policy.layout.categories
    allowed = _DRAWS_PER_BEAM_ENTRY * categories * (wanted if variables > 1 else 1)
    largest = max(2 * wanted, _MOST_VALUES_AT_ONCE // (policy.problems * variables))
    found: Arrivals | None = None
    now = policy.probs.new_zeros(policy.problems, 1)
    count, draws, needed = torch.zeros_like(now), 2 * wanted, 2.0 * wanted
    while needed <= allowed:
        samples, times = policy.sample(noise, draws), noise.exponential(draws)[:, 0].cumsum(1) + now
        found = _first_distinct(found, Arrivals(samples, hash_rows(samples), times.log()), wanted)
        before, count = count, found.log_times.isfinite().sum(1, keepdim=True)
        # New outcomes only get rarer, so this many more draws are needed at the least.
        needed = float(((wanted - count) * draws / (count - before).clamp(min=0.5)).max())
        if not needed:
            return found
        now, allowed = times[:, -1:], allowed - draws
        draws = min(max(round(2 * needed), wanted // 2), largest)
    samples, log_times = _search(policy, noise, wanted)
    later = Arrivals(samples, hash_rows(samples), torch.logaddexp(now.log(), log_times))
    return _first_distinct(found, later, wanted)


def _search(policy: Choices | Subset, noise: Noise, wanted: int) -> tuple[Tensor, Tensor]:
    if isinstance(policy, Subset):
        return race_subsets(policy, noise, wanted)
    rest = run_race(policy.as_categorical().log_probs, noise, wanted)
    log_times = torch.where(rest.log_probs > -torch.inf, rest.log_times, torch.inf)
    return policy.from_indices(rest.samples[:, 0]), log_times[:, 0]


def _first_distinct(earlier: Arrivals | None, later: Arrivals, wanted: int) -> Arrivals:
    if earlier is not None:
        later = Arrivals(*(torch.cat(pair, 1) for pair in zip(earlier, later, strict=True)))
    samples, hashes, log_times = later
    # An empty place must not hide a later arrival of whichever outcome it lists.
    counts = first_occurrences(torch.where(log_times < torch.inf, hashes, hashes[:, :1])).cumsum(1)
    places = torch.arange(1, wanted + 1, device=counts.device).repeat(len(counts), 1)
    rows = torch.searchsorted(counts, places).clamp_(max=counts.shape[1] - 1)
    log_times = torch.where(places <= counts[:, -1:], log_times.gather(1, rows), torch.inf)
    return Arrivals(take_rows(samples, rows), hashes.gather(1, rows), log_times)


def _log_probs(policy: Choices | Subset, samples: Tensor) -> Tensor:
    if isinstance(policy, Subset):
        return policy.log_prob(samples)
    if not isinstance(policy, Bernoulli):
        return policy.lookup(policy.probs, samples).log_().sum(2)
    sizes = policy.logits.abs()
    flips = (samples - policy.mode[:, None]).abs_()
    return -(sizes[:, None] @ flips.mT)[:, 0] - (-sizes).exp().log1p().sum(1, keepdim=True)
