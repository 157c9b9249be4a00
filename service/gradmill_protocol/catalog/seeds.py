"""How the rows of a seeded reward are dealt into groups that share a seed.

Each group is estimated as a problem of its own. A seed's luck is common to its rows, so the
group's baseline takes it out, and the groups are independent, so their spread is the error.
"""

import math

import numpy as np
from msgspec.structs import replace

from gradmill_protocol.catalog.estimators import CATALOG
from gradmill_protocol.wire.tensors import Array
from gradmill_protocol.work.estimates import Estimate
from gradmill_protocol.work.plans import BLOCK_ELEMENTS, SeedGroups

# A baseline from fewer rows adds over a third to the variance.
_LEAST_ROWS = 4
# Student's t for fewer seeds makes an interval over twice as wide as it need be.
_SEEDS_FOR_AN_INTERVAL = 4
# Each seed has a copy of its problem.
_MOST_COPIED_LOGITS = 2**23
# 31 bits suit the seed argument of every language and library.
_MASK = 2**31 - 1
_ODD_MULTIPLIERS = (0x7FEB352D, 0x446CA68B, 0x2C1B3C6D)


def choose_seed_groups(estimate: Estimate) -> SeedGroups:
    """More seeds average their luck, and more rows for each give a better baseline or surrogate.
    So both grow with the budget."""
    samples, policy = estimate.samples, estimate.policy
    cost = CATALOG[estimate.estimator].cost(policy, estimate.options)
    replicates = max(cost.least_replicates, -(-_LEAST_ROWS // cost.rows))
    most = max(_SEEDS_FOR_AN_INTERVAL, _MOST_COPIED_LOGITS // policy.logits.size)
    wanted = min(max(_SEEDS_FOR_AN_INTERVAL, round(math.sqrt(samples) / 2)), most)
    count = max(1, min(wanted, samples // (cost.shared_rows + cost.rows * replicates)))
    # Given its seed the reward is deterministic, so `auto` need not pay for a row twice. But a row
    # that stands for several cannot be dropped.
    deterministic = estimate.estimator == "auto" and estimate.reward.on_missing != "drop"
    if deterministic and (outcomes := policy.largest_support) <= samples // count:
        count = min(samples // int(outcomes), most)
    return SeedGroups(count, samples // count, deterministic)


def as_groups(estimate: Estimate, groups: SeedGroups, *, only_shape: bool = False) -> Estimate:
    """The request with each problem repeated once for each of its seeds.

    `only_shape` is for a price: large logits are then not copied, and have only the right shape.
    """
    logits = estimate.policy.logits
    if only_shape and logits.size * groups.count > BLOCK_ELEMENTS:
        logits = np.broadcast_to(logits[:1], (len(logits) * groups.count, *logits.shape[1:]))
    else:
        logits = logits.repeat(groups.count, 0)
    policy = replace(estimate.policy, logits=logits)
    reward = replace(estimate.reward, deterministic=groups.deterministic)
    # Without labels, no rows are remembered. Those of an earlier seed would only mislead.
    fields = {"samples": groups.rows, "batched": True, "problem_ids": None}
    return replace(estimate, policy=policy, reward=reward, **fields)


def seeds_of(estimate: Estimate, groups: Array) -> Array:
    """For groups by their number in the request. Every step of the scrambling can be undone, so no
    two groups share a seed, and neighbours share no pattern that a weak generator could show."""
    keys = np.random.SeedSequence(estimate.seed, spawn_key=(estimate.step,)).generate_state(3)
    seeds = groups.astype(np.int64)
    for key, multiplier in zip(keys.tolist(), _ODD_MULTIPLIERS, strict=True):
        seeds = ((seeds + key) & _MASK) * multiplier & _MASK
        seeds ^= seeds >> 15
    return seeds.astype(np.int32)
