"""The course of a request with a seeded reward: see `catalog.seeds`.

The estimator sees each seed's group as a problem. A problem's gradient is the mean of its groups',
and its variance is their spread, which includes the luck of the seeds.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from msgspec import structs

from gradmill_engine.backend.arrays import as_tensor
from gradmill_engine.backend.devices import to_device
from gradmill_engine.diagnostics.intervals import default_allowance, unseen_draw
from gradmill_engine.diagnostics.observations import Observations
from gradmill_engine.diagnostics.results import Finished
from gradmill_engine.distributions import open_distribution
from gradmill_engine.estimation.dropping import Group
from gradmill_engine.estimation.estimation import Estimation
from gradmill_engine.estimation.questions import Draw, Question
from gradmill_engine.estimation.report import Report
from gradmill_engine.interface import LeftOut, Tensors
from gradmill_engine.reductions import SampleMean
from gradmill_protocol.catalog.seeds import as_groups, seeds_of
from gradmill_protocol.wire.tensors import Array

# A few seeds may all miss a rare piece of luck. The expected reward's interval allows for one more
# seed, this many times as far from the mean as any that was seen.
_UNSEEN_LUCK = 1.0
_DETAIL = "details."


class Seeded(Estimation):
    def __post_init__(self) -> None:
        assert self.plan.seeds is not None
        (self._request,), self._seeds = self.estimates, self.plan.seeds.count
        self.estimates = [as_groups(self._request, self.plan.seeds)]
        super().__post_init__()
        self._report = Report(self._request, self._contexts.backend)
        self._shares = [(self._request, slice(0, self._request.policy.problems))]
        self._figures: Tensors = {}
        """Each has an entry for every group."""
        self._usable = np.ones(self.estimate.policy.problems, bool)
        self._weights: list[tuple[Array, Array, Array]] = []

    def _pose(self, draw: Draw) -> Question:
        question = super()._pose(draw)
        groups, weights = question.problems, question.weights / self._seeds
        seeds = seeds_of(self._request, groups)
        return structs.replace(
            question, problems=groups // self._seeds, weights=weights, seeds=seeds
        )

    @np.errstate(all="ignore")
    def replies(self) -> list[dict[str, Any]]:
        usable = self._usable.reshape(-1, self._seeds)
        counts = usable.sum(1)
        self._report.blank[:] = counts == 0
        for groups, sources, weights in self._weights:
            self._report.correct_weights(sources, weights / counts[groups // self._seeds, None])
        # Dropped rows may leave problems with different numbers of seeds.
        usable[counts == 0, 0] = True
        for count in np.unique(counts.clip(1)).tolist():
            problems = np.flatnonzero(counts.clip(1) == count)
            groups = np.arange(usable.size).reshape(usable.shape)[problems][usable[problems]]
            places = to_device(groups.reshape(-1, count), self._contexts.device)
            figures = {name: each[places] for name, each in self._figures.items()}
            self._report.results.add(problems, self._combined(problems, figures))
        return super().replies()

    def _note_rows_used(self, group: Group) -> None:
        self._report.doubtful[group.problems[group.doubtful] // self._seeds] = True
        self._usable[group.problems] = bool(group.pieces)
        self._weights.append((group.problems, *group.final_weights()))

    def _add(self, problems: slice | Array, finished: Finished) -> None:
        summary, observed, distribution = finished
        gradient, reward = summary.gradient, summary.expected_reward
        if summary.categories is not None:
            gradient = torch.zeros_like(distribution.logits).scatter_add_(
                2, summary.categories, gradient
            )
        # An outcome is unseen only if every group missed it.
        draws = self._seeds * (1 if summary.unseen_draws is None else summary.unseen_draws)
        unseen = unseen_draw(replace(summary, unseen_draws=draws), observed)
        figures = {
            "gradient": gradient,
            "allowance": default_allowance(summary, distribution, unseen),
            "reward": as_tensor(observed.mean.value) if reward is None else reward,
            "lowest": as_tensor(observed.lowest),
            "highest": as_tensor(observed.highest),
            "distinct": observed.distinct(),
            "biased": summary.biased,
            "terms": observed.terms,
            **(summary.left_out._asdict() if summary.left_out else {}),
            **{_DETAIL + name: values for name, values in summary.details.items()},
        }
        places = problems if isinstance(problems, slice) else to_device(problems, gradient.device)
        for name, figure in figures.items():
            if figure is not None:
                values = torch.as_tensor(figure, dtype=torch.float64, device=gradient.device)
                if name not in self._figures:
                    self._figures[name] = values.new_zeros(len(self._usable), *values.shape[1:])
                self._figures[name][places] = values

    def _combined(self, problems: Array, figures: Tensors) -> Finished:
        """From figures [B, seeds, ...]."""
        count, backend = figures["reward"].shape[1], self._contexts.backend
        mean = {name: each.mean(1) for name, each in figures.items()}
        luck = (figures["reward"] - mean["reward"][:, None]).abs().amax(1)
        summary = replace(
            SampleMean.of(figures["gradient"]).summarise(),
            unseen_draws=count,
            biased=mean["biased"] > 0,
            allowance=figures["allowance"].amax(1),
            expected_reward_variance=SampleMean.of(figures["reward"]).variance,
            expected_reward_allowance=(_UNSEEN_LUCK * luck / count).square(),
            details={n.removeprefix(_DETAIL): v for n, v in mean.items() if n.startswith(_DETAIL)},
        )
        if "change" in figures:
            whole = SampleMean.of(figures["gradient"] + figures["change"]).variance
            null = mean["null_variance"] / count
            summary.left_out = LeftOut(mean["change"], null, whole, mean["doubted"] > 0)
        observed = replace(
            Observations.without_rows(mean["reward"], backend),
            lowest=backend.view(figures["lowest"].amin(1)),
            highest=backend.view(figures["highest"].amax(1)),
            # The likeliest sample may be among every group's.
            distinct_samples=backend.view((figures["distinct"] - 1).sum(1) + 1),
            terms=mean.get("terms"),
        )
        policy = self._request.policy
        policy = structs.replace(policy, logits=policy.logits[problems])
        return Finished(summary, observed, open_distribution(policy, slice(None), backend.device))
