"""Every kind of work that travels from a route through the queue to the engine.

The larger kinds have modules of their own. These structs are stored: see `stored`.
"""

from typing import Any, TypeAlias

from msgspec import Struct

from gradmill_protocol.work.estimates import Ask, Estimate, Tell
from gradmill_protocol.work.rollouts import Ppo, Rollouts


class Compare(Struct, tag="compare"):
    """`contenders` holds each estimator's name and options; `estimate` holds all the rest."""

    estimate: Estimate
    contenders: list[tuple[str, dict[str, Any]]]
    repeats: int
    smaller: list[tuple[int, int]] = []
    """Further trials: the index of a contender, and a smaller budget that it can run on."""
    skipped: list[tuple[str, str]] = []
    """Estimators that cannot run, each with its error's code."""

    @property
    def deadline_s(self) -> float:
        return self.estimate.deadline_s

    @property
    def has_reference(self) -> bool:
        """A callback is enumerated when that costs no more than one more contender would."""
        estimate = self.estimate
        return estimate.reward.tables is not None or (
            estimate.reward.deterministic
            and estimate.policy.largest_support <= estimate.samples * self.repeats
        )

    def most_evaluations(self) -> int:
        """Of a callback. `exact` costs nothing more, since it is the reference."""
        estimate = self.estimate
        trials = [(index, estimate.samples) for index in range(len(self.contenders))] + self.smaller
        sampled = sum(samples for index, samples in trials if self.contenders[index][0] != "exact")
        # A table's reference is in closed form, however many outcomes there are.
        enumerated = self.has_reference and estimate.reward.tables is None
        reference = int(estimate.policy.largest_support) if enumerated else 0
        return estimate.policy.problems * (sampled * self.repeats + reference)


class StudyWork(Struct):
    """What needs a study's surrogate, and so a worker."""

    name: str
    study_id: str
    rows: int
    variables: int
    uneven_variables: int
    """Those that are ordered, and one of each other size: each is a pass over the kernel."""
    deadline_s: float


class Suggest(StudyWork, tag="suggest"):
    count: int
    seed: int
    remaining: int | None = None
    total: int | None = None
    patience_s: float | None = None


class FindBest(StudyWork, tag="best"):
    pass


Work: TypeAlias = Estimate | Ask | Tell | Compare | Rollouts | Ppo | Suggest | FindBest
