"""The course of a request with `precision`: rows come in rounds, until the error is small enough.

Each problem has rounds of its own, and after each it is estimated again from all its rows. Those
with rounds of one size are drawn and estimated together. A round begins only when the one before
has been told for every problem, so the order of the rows does not depend on how quickly rewards
arrive. A question carries its round's plan, so an estimation that is told stored questions makes
none of their decisions again.
"""

from collections import deque

import numpy as np
import torch
from torch import Tensor

from gradmill_engine.backend.arrays import joined, selected
from gradmill_engine.diagnostics.results import Results
from gradmill_engine.estimation import planning
from gradmill_engine.estimation.analysis import analyse
from gradmill_engine.estimation.estimation import Estimation
from gradmill_engine.estimation.pieces import Piece, batches, kind_of
from gradmill_engine.estimation.questions import Draw, Question, merges_repeats
from gradmill_engine.estimation.schedule import choose_block
from gradmill_engine.interface import Estimator, Feedback, Rows, Tensors
from gradmill_engine.randomness import Block, Chunk
from gradmill_protocol.wire.tensors import Array
from gradmill_protocol.work.plans import BLOCK_ELEMENTS, Round, RoundChunk

# Draws are made this far ahead of their questions, so that problems find others of their size.
_ELEMENTS_AHEAD = 8 * BLOCK_ELEMENTS


class Rounds(Estimation):
    def __post_init__(self) -> None:
        super().__post_init__()
        plan, problems = self.plan, range(self.estimate.policy.problems)
        assert plan.first_round is not None
        first = Round(plan.recipe, plan.budget, plan.first_round, plan.first_round, 0)
        self._open: dict[int, list[Piece]] = {problem: [] for problem in problems}
        """The rows of each problem that has not finished."""
        self._lessons: dict[int, Tensors] = {}
        # A problem is due a round, then drawn, then answered, and then up for review.
        self._due: dict[int, Round] = dict.fromkeys(problems, first)
        self._undrawn: deque[RoundChunk] = deque()
        self._answered: dict[int, Round] = {}
        self._reviews: deque[dict[int, Round]] = deque()
        self._known: dict[bytes, tuple[int, float]] = {}
        self._estimators: dict[tuple[int, int], Estimator] = {}
        self._successors: dict[tuple[int, float], Round | None] = {}
        self._most_spent = 0
        self._sampled = False

    @property
    def done(self) -> bool:
        return not self._open

    @property
    def can_ask(self) -> bool:
        busy = self._drawn or self._undrawn or self._due or self._reviews
        return bool(busy or (self._answered and self._asked == self._told))

    def progress(self, begun: float = 0.0) -> float:
        """A rough figure, since nobody knows how many rounds the open problems will need."""
        problems = self.estimate.policy.problems
        share_spent = self._most_spent / self.estimate.samples
        return 1 - len(self._open) / problems * (1 - share_spent / 2)

    def _draw(self) -> Draw | None:
        if not (self._drawn or self._undrawn or self._due or self._reviews):
            self._reviews.extend(self._alike(self._answered))
            self._answered = {}
        if self._reviews:
            self._review(self._reviews.popleft())
            return None
        for problem in sorted(self._due):
            self._begin(problem, self._due.pop(problem))
        if not self._drawn:
            room, parameters = _ELEMENTS_AHEAD, self.estimate.policy.layout.working_size
            while self._undrawn and room > 0:
                part = self._undrawn.popleft()
                self._drawn.append(self._blank_draw(self._asked + len(self._drawn), part))
                room -= part.replicates * part.round.budget.elements + parameters
            self._choose_rows()
        draw = self._drawn.popleft()
        if draw.round and draw.round.first_replicate == draw.round.round.first_replicate:
            self._remember(draw)
        return draw

    def _rows_to_extend(self, draw: Draw) -> Rows | None:
        earlier = self._open[draw.chunk.problems.start]
        return earlier[0].rows if earlier and draw.estimator.pooling else None

    def _pose(self, draw: Draw) -> Question:
        """A deterministic reward is not asked again about a row of an earlier round."""
        question = super()._pose(draw)
        if not self._known or question.samples is None:
            return question
        # The last entry of each array is for the rows that get no answer.
        found = [self._known.get(key, (-1, 0.0)) for key in _keys(question.samples)]
        sources, rewards = np.array([*found, (-1, 0.0)]).T
        new, renumbered = np.flatnonzero(sources[:-1] < 0), np.full(len(sources), -1)
        renumbered[new] = np.arange(len(new))
        memo, answer_of = question.memo, question.memo["answer_of"]
        memo["answer_of"], memo["known_rewards"] = renumbered[answer_of], rewards[answer_of]
        memo["earlier_sources"] = sources.astype(np.int64)[answer_of]
        question.problems, question.weights = question.problems[new], question.weights[new]
        question.samples = question.samples[new]
        return question

    def _tell(self, draw: Draw, feedback: Feedback, sources: Tensor | None) -> None:
        part, estimator = draw.round, draw.estimator
        assert part is not None
        # A pooled round lists the earlier rows too, and an enumeration lists every outcome.
        if part.first_replicate == 0 and (estimator.pooling or estimator.enumerates):
            self._open[part.problem] = []
        self._open[part.problem].append(Piece.of(draw, feedback, sources))
        self._most_spent = max(self._most_spent, part.round.spent)
        self._due.pop(part.problem, None)
        self._answered.pop(part.problem, None)
        if draw.ends_round:
            self._answered[part.problem] = part.round

    def _alike(self, answered: dict[int, Round]) -> list[dict[int, Round]]:
        """Batches of problems that can be estimated together."""
        items = []
        for index, last in answered.items():
            estimator, pieces = self._estimator_of(last), self._open[index]
            # A batch's lessons could not be divided between those that stop and those that go on.
            apart = index if self.estimate.state and estimator.learner else None
            kind = apart, last.spent, *(kind_of(estimator, p.context, p) for p in pieces)
            items.append((kind, pieces[-1].context, (index, last)))
        return list(map(dict, batches(items, self._offload.blocks)))

    def _review(self, batch: dict[int, Round]) -> None:
        """Each of these problems finishes, or is due another round."""
        contexts, target = self._contexts, self.estimate.precision
        assert target is not None
        last = next(iter(batch.values()))
        estimator, pieces = self._estimator_of(last), joined([self._open[index] for index in batch])
        for found in analyse(contexts, self._offload, estimator, pieces):
            members = found.group.problems.tolist()
            # A round that is too large to learn from leaves the lessons of the one before.
            if found.lessons:
                self._lessons[members[0]] = found.lessons
            so_far = Results(contexts.estimate_of(found.group.problems), contexts.backend)
            so_far.add(slice(None), found.finished)
            reached = (columns := so_far.finish())["precision"]
            plans = [self._successor(last, planning.growth(each, target)) for each in reached]
            has_more = np.array([plan is not None for plan in plans])
            stops = ~has_more | (reached <= target) | self.last_round
            summary = found.finished.summary
            summary.biased = (
                torch.from_numpy(has_more & (columns["status"] != "exact")) | summary.biased
            )
            for index, plan, stop in zip(members, plans, stops, strict=True):
                if plan is None or stop:
                    del self._open[index]
                    contexts.take_lessons(np.array([index]), self._lessons.pop(index, {}))
                else:
                    self._due[index] = plan
            if stops.any():
                self._finish(selected(found._replace(lessons={}), stops))
                # Unless every problem was enumerated, the reply names a method that sampled.
                if not self._sampled:
                    self.estimator, self._sampled = estimator, not estimator.enumerates

    def _begin(self, problem: int, plan: Round) -> None:
        end, layout = plan.budget.replicates, self.estimate.policy.layout
        size = choose_block(plan.budget, layout.working_size).replicates
        for first in range(plan.first_replicate, end, size):
            self._undrawn.append(RoundChunk(plan, problem, first, min(size, end - first)))

    def _remember(self, draw: Draw) -> None:
        """Note the rewards of the problem's earlier rows, if this round may repeat them."""
        self._known = {}
        goes_on_racing = draw.estimator.pooling and draw.rows and draw.rows.distinct
        if goes_on_racing or not (
            merges_repeats(self.estimate) and self.estimate.policy.layout.discrete
        ):
            return
        for piece in self._open[draw.chunk.problems.start]:
            if piece.rows.samples is not None and piece.rows.points is None:
                sources, rewards = piece.sources[0].numpy(), piece.feedback.rewards[0].numpy()
                asked = sources >= 0
                feedback = zip(sources[asked].tolist(), rewards[asked].tolist(), strict=True)
                keys = _keys(piece.rows.samples[0].numpy()[asked])
                self._known.update(zip(keys, feedback, strict=True))

    def _blank_draw(self, index: int, part: RoundChunk | None) -> Draw:
        assert part is not None
        plan, pieces = part.round, self._open[part.problem]
        estimator = self._estimator_of(plan)
        block = Block(self.estimate.seed, index, slice(0, 1), part.replicates)
        problems = slice(part.problem, part.problem + 1)
        chunk = Chunk(problems, part.first_replicate, part.replicates, [block])
        answered = plan.budget.shared_rows if part.first_replicate else 0
        if pieces and estimator.pooling:
            answered = pieces[0].sources.shape[1]
        context = self._contexts.of_chunk(chunk, estimator, plan.budget, plan.samples)
        return Draw(index, chunk, estimator, context, None, answered, part)

    def _estimator_of(self, plan: Round) -> Estimator:
        if (key := (plan.samples, plan.spent)) not in self._estimators:
            self._estimators[key] = planning.estimator_of(self.estimate, plan)
        return self._estimators[key]

    def _successor(self, last: Round, factor: float) -> Round | None:
        if (key := (last.spent, factor)) not in self._successors:
            self._successors[key] = planning.next_round(self.estimate, last, factor)
        return self._successors[key]


def _keys(samples: Array) -> list[bytes]:
    return [row.tobytes() for row in samples.astype(np.int32)]
