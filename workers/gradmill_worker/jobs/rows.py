"""Rows on their way to a reward, cut to any length."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gradmill_engine import Question
from gradmill_protocol.wire.tensors import Array
from gradmill_protocol.work.estimates import Estimate

_FIELDS = ("problems", "samples", "points", "weights", "seeds")
# Real-valued rows count as the same if they agree this closely. Another kind of CPU rounds them
# differently, by about a thousandth of this.
_ROUNDING = 1e-12


@dataclass(frozen=True, slots=True)
class RowBatch:
    fields: dict[str, Array]
    """One entry for each row: what a call or an ask holds, and the ledger's `numbers`."""

    @classmethod
    def of(cls, question: Question, numbers: Array | None = None) -> Self:
        fields = {name: getattr(question, name) for name in _FIELDS} | {"numbers": numbers}
        return cls({name: array for name, array in fields.items() if array is not None})

    @classmethod
    def join(cls, batches: Sequence[Self]) -> Self:
        if len(batches) == 1:
            return batches[0]
        fields = {
            n: np.concatenate([each.fields[n] for each in batches]) for n in batches[0].fields
        }
        return cls(fields)

    def __len__(self) -> int:
        return len(self.problems)

    def __getitem__(self, chosen: Array | slice) -> Self:
        return type(self)({n: a[chosen] for n, a in self.fields.items()})

    @property
    def numbers(self) -> Array:
        return self.fields["numbers"]

    @property
    def problems(self) -> Array:
        return self.fields["problems"]

    @property
    def values(self) -> Array:
        return self.fields["points" if "points" in self.fields else "samples"]

    @property
    def point_shape(self) -> tuple[int, ...] | None:
        """None unless gradients are due."""
        return self.values.shape[1:] if "points" in self.fields else None

    def document(self, call_id: str, context: Any, estimate: Estimate) -> dict[str, Any]:
        document = {"id": call_id, "context": context, **self.fields}
        document.pop("numbers", None)
        if not estimate.sends_weights:
            document["weights"] = None
        if estimate.reward.per_example:
            document["minibatch_seeds"] = estimate.minibatch_seeds()
        layout = estimate.policy.layout
        may_send_points = estimate.estimator == "auto" and estimate.reward.differentiable
        if may_send_points and "samples" in document and layout.family.has_category_axis:
            document |= {"categories": layout.shape[-1], "sizes": layout.sizes}
        return document

    def fingerprints(self) -> Array:
        """A hash of each row's problem and values, or for real values a weighted sum."""
        return self._terms().sum(1) if self.values.dtype.kind == "f" else self._hashes()

    def matches(self, fingerprints: Array) -> Array:
        if fingerprints.dtype.kind != "f":
            return np.asarray(self._hashes() == fingerprints)
        terms = self._terms()
        return np.asarray(abs(terms.sum(1) - fingerprints) <= _ROUNDING * abs(terms).sum(1))

    def _terms(self) -> Array:
        # No whole multiples of these weights cancel, so different rows get different sums.
        values = self.values.reshape(len(self), -1)
        terms: Array = values * (2 + np.cos(np.arange(1, values.shape[1] + 1)))
        terms *= 1.0 + self.problems[:, None]
        return terms

    def _hashes(self) -> Array:
        columns = (self.problems[:, None], self.values.reshape(len(self), -1))
        table = np.hstack([np.ascontiguousarray(column).view(np.uint8) for column in columns])
        digests = b"".join([hashlib.blake2b(row.data, digest_size=8).digest() for row in table])
        return np.frombuffer(digests, "<i8")


def digest_of(*arrays: Array | None) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        if array is not None:
            digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
