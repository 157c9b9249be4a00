"""What `state` holds for `auto`: the newest rows of each labelled problem, and their prior.

For P problems, most recently seen first, with H rows each, newest first:

    labels [P]   hashes          samples [P, H, bytes]   packed bits       rewards [P, H]
    counts [P]   rows in use     variances [P, parts + 1]  noise last      gains [P]

A gain is the log of how many times smaller the squared error has been for having a past.
"""

import hashlib
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import pad

from gradmill_engine.backend.arrays import TINY, as_tensor
from gradmill_engine.backend.hashing import first_occurrences, hash_rows
from gradmill_engine.estimators.auto.weighted_sample import WeightedSample
from gradmill_engine.interface import Context, Learner, Tensors
from gradmill_engine.surrogates.fit import Fit
from gradmill_engine.surrogates.past import LEAST_VARIANCE, USUAL_VARIANCES, Past
from gradmill_protocol.catalog import auto_costs
from gradmill_protocol.catalog.auto_costs import MOST_REMEMBERED_ROWS, state_bytes_per_row
from gradmill_protocol.wire.tensors import LARGEST_VALUE, Array
from gradmill_protocol.work.estimates import Estimate
from gradmill_protocol.work.layout import Layout

# With a smaller weight in the surrogate, the earlier rewards are taken to be another function's.
_LEAST_PAST_WEIGHT = 0.02
# The gain is a running mean of logarithms, each limited so that no one request rules it.
_GAIN_RATE = 0.3
_LARGEST_GAIN = 3.0
_ROW_FIELDS = ("samples", "rewards")


def look_up(most_rows: int, learned: Tensors, labels: list[str]) -> Tensors:
    """The entry of each label. One that was never seen has no rows."""
    digests = (hashlib.blake2b(ascii(label).encode(), digest_size=8) for label in labels)
    hashes = torch.tensor([int.from_bytes(digest.digest(), signed=True) for digest in digests])
    found = hashes[:, None] == learned["labels"]
    if not found.numel():
        # Labels that are not found read the first problem and clear it, so there must be one.
        learned = {name: pad(t, (0, 0) * (t.ndim - 1) + (0, 1)) for name, t in learned.items()}
        found = pad(found, (0, 1))
    seen, places = found.byte().max(1)
    counts = learned["counts"][places] * seen
    rows = min(most_rows, int(counts.max()))
    usual = learned["variances"].new_tensor(USUAL_VARIANCES)
    return {
        "labels": hashes,
        "samples": learned["samples"][:, :rows].index_select(0, places).mul_(seen[:, None, None]),
        "rewards": learned["rewards"][:, :rows].index_select(0, places).mul_(seen[:, None]),
        "known": torch.arange(rows) < counts[:, None],
        "variances": torch.where(seen[:, None] > 0, learned["variances"][places], usual),
        "gains": learned["gains"][places] * seen,
    }


def recall(context: Context) -> Past:
    layout, entry = context.distribution.layout, context.remembered
    samples = _regrouped(entry["samples"], 8, _bits(layout), layout.variables)
    samples.clamp_(max=layout.categories - 1)
    return Past(samples, entry["rewards"], entry["known"], entry["variances"])


def lessons(
    context: Context, past: Past, draws: WeightedSample, rewards: Tensor, fit: Fit
) -> Tensors:
    """The entries of this chunk's problems for the next `state`."""
    layout, earlier = context.distribution.layout, context.remembered
    known, variances, gains = past.known, past.variances, earlier["gains"]
    if (review := fit.review) is not None:
        # Equal rewards are fitted perfectly by a constant, yet say nothing against the past.
        constant = ~rewards.diff().any(1)
        trusted = ((review.past_weight > _LEAST_PAST_WEIGHT) | constant) & known.any(1)
        known = known & trusted[:, None]
        usual = variances.new_tensor(USUAL_VARIANCES)
        variances = torch.where(trusted[:, None], review.variances, usual)
        fitted = review.held_out_without.shape[1]
        errors = torch.stack([review.held_out_without, fit.held_out[:, :fitted]])
        variance = (draws.variance_weight[:, :fitted] * errors.square()).sum(2)
        without, with_past = (variance + TINY).log()
        gain = (without - with_past).clamp(-_LARGEST_GAIN, _LARGEST_GAIN)
        gains = gains.lerp(gain, _GAIN_RATE) * trusted
    backend = context.distribution.backend
    samples, rewards = (each[:, :MOST_REMEMBERED_ROWS] for each in (draws.samples, rewards))
    packed = torch.cat(
        [_regrouped(samples, _bits(layout), 8, _width(layout)), earlier["samples"]], 1
    )
    known = pad(known, (samples.shape[1], 0), value=True)
    if context.deterministic:
        # A repeat teaches nothing, and late in a run it would push out the rows that do.
        known &= as_tensor(first_occurrences(hash_rows(packed, backend), backend))
    order = (~known).byte().argsort(dim=1, stable=True)[:, :MOST_REMEMBERED_ROWS]
    entry = {
        "labels": earlier["labels"],
        "samples": as_tensor(backend.pick(backend.view(packed), backend.view(order))),
        "rewards": torch.cat([rewards, past.rewards], 1).gather(1, order),
        "counts": known.sum(1).clamp_(max=MOST_REMEMBERED_ROWS),
        "variances": variances,
        "gains": gains,
    }
    return {f"{name} {context.problems[0]}": tensor for name, tensor in entry.items()}


def _initial(estimate: Estimate) -> Tensors:
    return {
        "labels": torch.zeros(0, dtype=torch.int64),
        "samples": torch.zeros(0, 0, _width(estimate.policy.layout), dtype=torch.uint8),
        "rewards": torch.zeros(0, 0, dtype=torch.float64),
        "counts": torch.zeros(0, dtype=torch.int64),
        "variances": torch.zeros(0, len(USUAL_VARIANCES), dtype=torch.float64),
        "gains": torch.zeros(0, dtype=torch.float64),
    }


def _learn(learned: Tensors, taught: Tensors, estimate: Estimate) -> Tensors:
    """This request's problems, then as many of the others as fit, each label once."""
    layout = estimate.policy.layout
    parts = {
        name: [t for key, t in taught.items() if key.startswith(name)] + [earlier]
        for name, earlier in learned.items()
    }
    rows = max(int(counts.max()) for counts in parts["counts"] if len(counts))
    rows = min(rows, auto_costs.rows_that_state_holds(layout, estimate.policy.problems))
    problem_bytes = auto_costs.STATE_BYTES_PER_PROBLEM + rows * state_bytes_per_row(layout)
    room = auto_costs.MOST_STATE_BYTES // problem_bytes
    # Thousands of earlier labels with a few rows each would be huge once padded.
    parts = {name: [t[:room] for t in tensors] for name, tensors in parts.items()}
    for name in _ROW_FIELDS:
        parts[name] = [pad(t, (0, 0) * (t.ndim - 2) + (0, rows - t.shape[1])) for t in parts[name]]
    merged = {name: torch.cat(tensors) for name, tensors in parts.items()}
    merged["counts"].clamp_(max=rows)
    labels, order = merged["labels"].sort(stable=True)
    firsts = order[pad(labels.diff() != 0, (1, 0), value=True)].sort().values
    return {name: tensor.index_select(0, firsts[:room]) for name, tensor in merged.items()}


def _is_sound(learned: Mapping[str, Array]) -> bool:
    rewards, counts, variances = learned["rewards"], learned["counts"], learned["variances"]
    return bool(
        len({len(array) for array in learned.values()}) == 1
        and learned["samples"].shape[1] == rewards.shape[1] <= MOST_REMEMBERED_ROWS
        and ((counts >= 0) & (counts <= rewards.shape[1])).all()
        and ((variances >= LEAST_VARIANCE) & (variances <= 1)).all()
        and (abs(rewards) <= LARGEST_VALUE).all()
        and (abs(learned["gains"]) <= _LARGEST_GAIN).all()
    )


LEARNER = Learner(_initial, _learn, _is_sound)


def _bits(layout: Layout) -> int:
    return (layout.categories - 1).bit_length()


def _width(layout: Layout) -> int:
    return state_bytes_per_row(layout) - torch.float64.itemsize


def _regrouped(numbers: Tensor, old_bits: int, new_bits: int, count: int) -> Tensor:
    """Write each row as one string of bits, the lowest first, and read `count` numbers from it."""
    numbers = numbers.long() if numbers.is_floating_point() else numbers
    bits = torch.stack([(numbers >> place & 1).byte() for place in range(old_bits)], 3).flatten(2)
    bits = pad(bits, (0, count * new_bits - bits.shape[2]))
    found = bits[..., ::new_bits].to(torch.uint8 if new_bits <= 8 else torch.int32, copy=True)
    for place in range(1, new_bits):
        found.add_(bits[..., place::new_bits], alpha=2**place)
    return found
