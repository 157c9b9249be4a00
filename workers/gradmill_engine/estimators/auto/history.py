"""What `state` holds for `auto`: the newest rows of each labelled problem, and their prior.

For P problems, most recently seen first, with H rows each, newest first:

    labels [P]   hashes          samples [P, H, bytes]   packed bits       rewards [P, H]
    counts [P]   rows in use     variances [P, parts + 1]  noise last      gains [P]
"""

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from gradmill_engine.interface import Context, Learner, Tensors
from gradmill_protocol.wire.tensors import LARGEST_VALUE
from gradmill_protocol.work.estimates import Estimate
from gradmill_protocol.work.layout import Layout
from gradmill_protocol.work.state import damaged_state

# Of `kernels.PARTS` and of noise, until a run's rewards say otherwise.
USUAL_VARIANCES = (0.35, 0.3, 0.1, 0.15, 0.05, 0.05)
LEAST_VARIANCE = 1e-6
# Older rows were drawn far from the present policy, and time grows as the cube of this.
MOST_ROWS = 384
MOST_BYTES = 2**20

_BYTES_PER_PROBLEM = 8 * (3 + len(USUAL_VARIANCES))
# With less of the vote than this, the earlier rewards are taken to be another function's.
_LEAST_TRUST = 1e-3
# The gain is a running mean of logarithms, each limited so that no one request rules it.
_GAIN_RATE = 0.3
_LARGEST_GAIN = 3.0
_ROW_FIELDS = ("samples", "rewards")


class Past(NamedTuple):
    """For the B problems of a chunk. Those never seen have no `known` rows."""

    samples: Tensor
    rewards: Tensor
    known: Tensor
    variances: Tensor
    gains: Tensor
    """[B]: the log of how many times smaller the squared error has been for having a past."""


class Review(NamedTuple):
    """How the past served one request."""

    variances: Tensor
    trust: Tensor
    gain: Tensor


def rows_that_fit(layout: Layout, problems: int) -> int:
    return min(MOST_ROWS, (MOST_BYTES // problems - _BYTES_PER_PROBLEM) // (_width(layout) + 8))


def recall(context: Context, most_rows: int) -> Past:
    learned, layout = context.learned, context.distribution.layout
    _check(learned)
    labels = _hashes(context)
    # One blank problem is appended, and stands in for every label that is not found.
    blank = {name: pad(t, (0, 0) * (t.ndim - 1) + (0, 1)) for name, t in learned.items()}
    blank["variances"][-1] = blank["variances"].new_tensor(USUAL_VARIANCES)
    found = pad(labels[:, None] == learned["labels"], (0, 1), value=True)
    kept = {name: tensor[found.byte().argmax(1)] for name, tensor in blank.items()}
    rows = min(most_rows, int(kept["counts"].max()))
    samples = _unpack(kept["samples"][:, :rows], layout).clamp_(max=layout.categories - 1)
    known = torch.arange(rows, device=labels.device) < kept["counts"][:, None]
    return Past(samples, kept["rewards"][:, :rows], known, kept["variances"], kept["gains"])


def lessons(
    context: Context, past: Past, samples: Tensor, rewards: Tensor, review: Review | None
) -> Tensors:
    """This chunk's problems as the next request should find them."""
    layout = context.distribution.layout
    known, variances, gains = past.known, past.variances, past.gains
    if review is not None:
        trusted = (review.trust > _LEAST_TRUST) & known.any(1)
        known = known & trusted[:, None]
        usual = variances.new_tensor(USUAL_VARIANCES)
        variances = torch.where(trusted[:, None], review.variances, usual)
        gains = gains.lerp(review.gain.clamp(-_LARGEST_GAIN, _LARGEST_GAIN), _GAIN_RATE) * trusted
    samples, rewards = samples[:, :MOST_ROWS], rewards[:, :MOST_ROWS]
    packed = _pack(torch.cat([samples, past.samples], 1), layout)
    known = pad(known, (samples.shape[1], 0), value=True)
    if context.deterministic:
        # A repeat teaches nothing, and late in a run it would push out the rows that do.
        same = (packed[:, :, None] == packed[:, None, : samples.shape[1]]).all(3)
        known &= ~same.tril(-1).any(2)
    order = (~known).byte().argsort(dim=1, stable=True)[:, :MOST_ROWS]
    entry = {
        "labels": _hashes(context),
        "samples": packed.take_along_dim(order[..., None], 1),
        "rewards": torch.cat([rewards, past.rewards], 1).gather(1, order),
        "counts": known.sum(1).clamp_(max=MOST_ROWS),
        "variances": variances,
        "gains": gains,
    }
    return {f"{name} {context.first_problem}": tensor for name, tensor in entry.items()}


def _initial(layout: Layout, options: Mapping[str, Any]) -> Tensors:
    return {
        "labels": torch.zeros(0, dtype=torch.int64),
        "samples": torch.zeros(0, 0, _width(layout), dtype=torch.uint8),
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
    rows = min(rows, rows_that_fit(layout, estimate.policy.problems))
    room = MOST_BYTES // (_BYTES_PER_PROBLEM + rows * (_width(layout) + 8))
    # Thousands of earlier labels with a few rows each would be huge once padded.
    parts = {name: [t[:room] for t in tensors] for name, tensors in parts.items()}
    for name in _ROW_FIELDS:
        parts[name] = [pad(t, (0, 0) * (t.ndim - 2) + (0, rows - t.shape[1])) for t in parts[name]]
    merged = {name: torch.cat(tensors) for name, tensors in parts.items()}
    merged["counts"].clamp_(max=rows)
    labels, order = merged["labels"].sort(stable=True)
    firsts = order[pad(labels.diff() != 0, (1, 0), value=True)].sort().values
    return {name: tensor[firsts[:room]] for name, tensor in merged.items()}


LEARNER = Learner(_initial, _learn)


def _check(learned: Tensors) -> None:
    """The checksum finds accidents, but is no signature."""
    rewards, counts, variances = learned["rewards"], learned["counts"], learned["variances"]
    sound = (
        len({len(tensor) for tensor in learned.values()}) == 1
        and learned["samples"].shape[1] == rewards.shape[1] <= MOST_ROWS
        and ((counts >= 0) & (counts <= rewards.shape[1])).all()
        and ((variances >= LEAST_VARIANCE) & (variances <= 1)).all()
        and (rewards.abs() <= LARGEST_VALUE).all()
        and (learned["gains"].abs() <= _LARGEST_GAIN).all()
    )
    if not sound:
        raise damaged_state()


def _hashes(context: Context) -> Tensor:
    assert context.labels is not None
    digests = (hashlib.blake2b(ascii(label).encode(), digest_size=8) for label in context.labels)
    numbers = [int.from_bytes(digest.digest(), signed=True) for digest in digests]
    return torch.tensor(numbers, device=context.distribution.device)


def _bits(layout: Layout) -> int:
    return (layout.categories - 1).bit_length()


def _width(layout: Layout) -> int:
    return -(-layout.variables * _bits(layout) // 8)


def _pack(samples: Tensor, layout: Layout) -> Tensor:
    return _regroup(samples, _bits(layout), 8, _width(layout)).byte()


def _unpack(packed: Tensor, layout: Layout) -> Tensor:
    return _regroup(packed.long(), 8, _bits(layout), layout.variables)


def _regroup(values: Tensor, bits: int, new_bits: int, count: int) -> Tensor:
    """Read the last axis as one string of bits, and cut it into `count` numbers."""
    string = (values[..., None] >> torch.arange(bits, device=values.device) & 1).flatten(2)
    string = pad(string, (0, count * new_bits - string.shape[2])).unflatten(2, (count, new_bits))
    return torch.sum(string << torch.arange(new_bits, device=values.device), 3)
