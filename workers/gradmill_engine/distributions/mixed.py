"""Problems whose parts have different distributions, and are independent of one another."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from gradmill_engine.distributions.base import Distribution, Outcomes, PowerSums, Quantity
from gradmill_engine.randomness import Noise
from gradmill_protocol.work.layout import Layout


class Mixed(Distribution):
    """Logits are the parts', flattened and end to end: [B, P]. Samples are float64."""

    def __init__(
        self, logits: Tensor, layout: Layout, temperature: float, parts: Sequence[Distribution]
    ) -> None:
        super().__init__(logits, layout, temperature)
        self.parts = parts

    def mapped(self, change: Callable[..., Tensor], *others: Self) -> Self:
        logits = change(self._given, *(other._given for other in others))
        alike = zip(self.parts, *(other.parts for other in others), strict=True)
        parts = [first.mapped(change, *rest) for first, *rest in alike]
        return type(self)(logits, self.layout, self._temperature, parts)

    def split(self, samples: Tensor) -> Iterator[tuple[Distribution, Tensor]]:
        """Each part, with its own variables of samples [B, ..., D]."""
        for part, place in zip(self.parts, self.layout.parts, strict=True):
            yield part, part.as_samples(samples[..., place.variables])

    def sample(self, noise: Noise, rows: int = 1) -> Tensor:
        return torch.cat([part.sample(noise, rows).double() for part in self.parts], -1)

    def log_prob(self, samples: Tensor) -> Tensor:
        return torch.stack([part.log_prob(own) for part, own in self.split(samples)]).sum(0)

    def score(self, samples: Tensor) -> Tensor:
        return join((part.score(own) for part, own in self.split(samples)), samples.ndim - 1)

    def unseen_score(self, share: Tensor) -> Tensor:
        return join(part.unseen_score(share) for part in self.parts)

    def weighted_score(self, samples: Tensor, weights: Tensor) -> Tensor:
        return join(part.weighted_score(own, weights) for part, own in self.split(samples))

    def replicate_sums(self, samples: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        sums = [part.replicate_sums(own, weights) for part, own in self.split(samples)]
        return join(total for total, _ in sums), join(squares for _, squares in sums)

    def power_sums(self, samples: Tensor, weights: Tensor, *, sparse: bool) -> PowerSums:
        sums = [part.power_sums(own, weights, sparse=False) for part, own in self.split(samples)]
        quadratic = (each.linear if each.quadratic is None else each.quadratic for each in sums)
        return PowerSums(join((each.linear for each in sums), 2), join(quadratic, 2))

    def entropy(self) -> Quantity:
        return _add([part.entropy() for part in self.parts])

    def kl(self, reference: Self) -> Quantity:
        return _add([own.kl(other) for own, other in zip(self.parts, reference.parts, strict=True)])

    @cached_property
    def support(self) -> Tensor:
        return torch.stack([part.support for part in self.parts]).prod(0)

    def outcomes(self, numbers: Tensor) -> Outcomes:
        listed = []
        for part in self.parts:
            listed.append(part.outcomes(numbers % part.support[:, None]))
            numbers = numbers // part.support[:, None]
        samples = torch.cat([each.samples.double() for each in listed], -1)
        return Outcomes(samples, torch.stack([each.probs for each in listed]).prod(0))


def join(pieces: Iterable[Tensor], axis: int = 1) -> Tensor:
    """Lay the parts' tensors end to end. From `axis` on, each is shaped like its logits."""
    return torch.cat([piece.flatten(axis) for piece in pieces], axis)


def _add(quantities: Sequence[Quantity]) -> Quantity:
    values = torch.stack([each.value for each in quantities])
    return Quantity(values.sum(0), join(each.gradient for each in quantities))
