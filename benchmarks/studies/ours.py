"""A study's search, driven in this process as a server would drive it."""

import copy
import heapq
import math
from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

from benchmarks.studies.tasks import Task
from gradmill_engine.search.search import Search
from gradmill_protocol.studies.rows import Definition
from gradmill_protocol.studies.study import Added, Head, Study, Suggested

# Each N has an ending of its own. They are run at values of N that are this share apart, and the
# scores between are interpolated.
_SCORING_GAP = 0.1
# Before its ending, a search does not depend on how many rows remain.
_MANY = 1000


def empty_study(task: Task) -> Study:
    definition = Definition(tuple(task.sizes), task.deterministic, tuple(task.ordered))
    return Study(Head("benchmark", definition, "", 0.0))


def uneven_seconds(rng: Generator) -> float:
    """Run times with a mean of 1, of which a tenth are under 0.2 and a tenth over 2.2."""
    return float(rng.lognormal(-0.5))


class _Run:
    """What `maximize` does, on a simulated clock."""

    def __init__(self, task: Task, rng: Generator, workers: int) -> None:
        self._task, self._rng, self._workers = task, rng, workers
        self._study = empty_study(task)
        self._searcher = Search(self._study.definition)
        self._running: list[tuple[float, list[int], float]] = []
        self._now, self.started = 0.0, 0

    def start_next(self, remaining: int = _MANY) -> None:
        if len(self._running) == self._workers:
            self._finish_next()
        study, rng = self._study, self._rng
        samples = self._searcher.suggest(study.rows, study.pending(0), 1, rng, remaining)
        study.apply(Suggested(samples, math.inf))
        (reward,) = self._task.observe(samples, rng)
        ends = self._now + uneven_seconds(rng)
        heapq.heappush(self._running, (ends, samples[0].tolist(), reward))
        self.started += 1

    def score_of_ending(self) -> float:
        """Of a copy that gives each worker one last row, and waits for them all."""
        run = copy.copy(self)
        run._study, run._running = copy.deepcopy(self._study), list(self._running)
        run._searcher = copy.copy(self._searcher)
        for remaining in reversed(range(self._workers)):
            run.start_next(remaining)
        while run._running:
            run._finish_next()
        best = run._searcher.best(run._study.rows)
        assert best is not None
        return float(self._task.reward(best.sample))

    def _finish_next(self) -> None:
        self._now, sample, reward = heapq.heappop(self._running)
        self._study.apply(Added(np.array([sample]), np.array([reward])))


def search(task: Task, rng: Generator, workers: int = 1) -> Iterator[float]:
    """For N = 1, 2 and so on: the true reward of what `maximize` returns for N evaluations.
    It is NaN while N is under `workers`."""
    run, scored, score = _Run(task, rng, workers), 0, math.nan
    while True:
        evaluations = run.started + workers
        earlier, score = score, run.score_of_ending()
        yield from np.linspace(earlier, score, evaluations - scored, endpoint=False)[1:]
        yield score
        scored = evaluations
        for _ in range(math.ceil(_SCORING_GAP * evaluations)):
            run.start_next()
