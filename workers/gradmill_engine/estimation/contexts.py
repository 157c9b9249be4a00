"""What an estimator is told of a request's problems, and what it learns for the next request."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from msgspec.structs import replace

from gradmill_engine.backend.arrays import backend_for, selected
from gradmill_engine.backend.devices import to_device, to_host
from gradmill_engine.distributions import open_distribution
from gradmill_engine.distributions.base import Distribution
from gradmill_engine.estimation.fusing import fuse
from gradmill_engine.estimation.schedule import side_by_side
from gradmill_engine.interface import Context, Estimator, Learner, Plan, Tensors
from gradmill_engine.randomness import Chunk, Noise
from gradmill_protocol.wire.tensors import LARGEST_VALUE, Array
from gradmill_protocol.work.estimates import Estimate
from gradmill_protocol.work.state import MAX_STATE_CHARACTERS, damaged_state, write_state


class Contexts:
    """For one request, or several that are fused. Each keeps its own seed and its own `state`."""

    def __init__(
        self, estimates: Sequence[Estimate], estimator: Estimator, device: torch.device
    ) -> None:
        self.estimate = estimates[0] if len(estimates) == 1 else fuse(estimates)
        self.device, self.backend = device, backend_for(device)
        self._starts = list(accumulate((each.policy.problems for each in estimates), initial=0))
        self.shares = list(zip(estimates, map(slice, self._starts, self._starts[1:]), strict=True))
        """The requests, each with its problems."""
        self.learnings = [Learning(estimator.learner, each, device) for each in estimates]
        self._opened: tuple[slice, Distribution] | None = None

    def of_chunk(self, chunk: Chunk, estimator: Estimator, plan: Plan, samples: int) -> Context:
        estimate, problems = self.estimate, chunk.problems
        if self._opened is None or self._opened[0] != problems:
            self._opened = problems, open_distribution(estimate.policy, problems, self.device)
        owner = self._owner(problems.start)
        (request, share), learned = self.shares[owner], self.learnings[owner].learned
        remembered: Tensors = {}
        if estimator.look_up:
            own = slice(problems.start - share.start, problems.stop - share.start)
            labels = request.problem_ids if request.batched and request.problem_ids else [""]
            learned, remembered = {}, estimator.look_up(learned, labels[own])
        return Context(
            distribution=self._opened[1],
            options=estimate.options,
            plan=plan,
            problems=np.arange(problems.start, problems.stop),
            first_replicate=chunk.first_replicate,
            replicates=chunk.replicates,
            samples=samples,
            deterministic=estimate.reward.deterministic,
            learned=learned,
            learning=estimate.state is not None,
            remembered=remembered,
            study=estimate.study,
            seeded=estimate.reward.seeded,
            terms=estimate.reward.terms,
        )

    def noise(self, *chunks: Chunk) -> Noise:
        """For the problems of these chunks, side by side."""
        if len(chunks) == 1 == len(self.shares):
            return Noise(chunks[0], self.estimate.step, self.device)
        owners = (self._owner(chunk.problems.start) for chunk in chunks for _ in chunk.blocks)
        steps = [self.shares[owner][0].step for owner in owners]
        return Noise(side_by_side(chunks), steps, self.device)

    def take_lessons(self, problems: Array, lessons: Tensors) -> None:
        if len(self.shares) == 1:
            add_lessons(self.learnings[0].lessons, lessons)
        elif lessons and self.estimate.state:
            owners = np.searchsorted(self._starts, problems, "right") - 1
            for owner in np.unique(owners):
                add_lessons(self.learnings[owner].lessons, selected(lessons, owners == owner))

    def estimate_of(self, problems: Array) -> Estimate:
        """The request, cut down to some of its problems' logits."""
        policy = self.estimate.policy
        logits = np.take(policy.logits, problems, 0)
        return replace(self.estimate, policy=replace(policy, logits=logits))

    def _owner(self, problem: int) -> int:
        return bisect_right(self._starts, problem) - 1


class Learning:
    """One request's `state`."""

    def __init__(self, learner: Learner | None, estimate: Estimate, device: torch.device) -> None:
        self._learner, self._estimate = learner, estimate
        self.lessons: Tensors = {}
        self.learned: Tensors = {}
        if learner is None:
            return
        initial = learner.initial(estimate)
        # `auto` may change its method during a run, so a state can hold another learner's arrays.
        stored = estimate.state.learned if estimate.state else {}
        if not (stored := {name: stored[name] for name in initial if name in stored}):
            self.learned = {name: tensor.to(device) for name, tensor in initial.items()}
            return
        self.learned = {name: to_device(a, device) for name, a in stored.items()}
        if not (_matches(self.learned, initial) and learner.is_sound(stored)):
            raise damaged_state()

    def next_state(self) -> str:
        state = self._estimate.state
        assert state is not None
        state = replace(state, step=state.step + 1)
        if self._learner is not None and self.lessons:
            now = self._learner.learn(self.learned, self.lessons, self._estimate)
            # A lesson that overflowed is dropped, or it would spoil every later training step.
            arrays = {name: to_host(tensor) for name, tensor in now.items()}
            if all(float(abs(each).max(initial=0)) <= LARGEST_VALUE**3 for each in arrays.values()):
                both = state.learned | arrays
                # Base64 takes 4 characters for 3 bytes, so half of the limit is a safe size.
                fits = sum(each.nbytes for each in both.values()) < MAX_STATE_CHARACTERS / 2
                state.learned = both if fits else arrays
        text = write_state(state)
        assert len(text) <= MAX_STATE_CHARACTERS, "a learner must bound what it keeps"
        return text


def add_lessons(total: Tensors, lessons: Tensors) -> None:
    for name, lesson in lessons.items():
        total[name] = total[name] + lesson if name in total else lesson


def _matches(learned: Tensors, initial: Tensors) -> bool:
    return learned.keys() == initial.keys() and all(
        learned[name].dtype == model.dtype
        and learned[name].ndim == model.ndim
        and all(size in (0, n) for size, n in zip(model.shape, learned[name].shape, strict=True))
        for name, model in initial.items()
    )
