"""A study's search, driven in this process as a server would drive it."""

import heapq
import itertools
import math
from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

from benchmarks.studies.tasks import Task
from gradmill_engine.search.search import Search
from gradmill_protocol.studies.records import Added, Head, Suggested
from gradmill_protocol.studies.rows import Definition
from gradmill_protocol.studies.study import Study

# Asking for a noisy study's best row costs as much as a suggestion.
_BEST_EVERY = 5


def empty_study(task: Task) -> Study:
    definition = Definition(tuple(task.sizes), task.deterministic, tuple(task.ordered))
    return Study(Head("benchmark", definition, "", 0.0))


def uneven_seconds(rng: Generator) -> float:
    """Run times with a mean of 1, of which a tenth are under 0.2 and a tenth over 2.2."""
    return float(rng.lognormal(-0.5))


def search(task: Task, rng: Generator, workers: int = 1) -> Iterator[float]:
    """The true reward of the study's `best` after each evaluation.

    A row counts as paid for when it starts. So the Nth score is what `maximize` returns for N
    evaluations: it starts N rows, and waits for those that are still running.
    """
    assert task.deterministic or workers == 1
    study = empty_study(task)
    searcher = Search(study.definition)
    running: list[tuple[float, list[int], float]] = []
    now, score = 0.0, -math.inf
    for done in itertools.count():
        samples = searcher.suggest(study.rows, study.pending(0), workers - len(running), rng)
        study.apply(Suggested(samples, math.inf))
        for sample, reward in zip(samples.tolist(), task.observe(samples, rng), strict=True):
            heapq.heappush(running, (now + uneven_seconds(rng), sample, reward))
            if task.deterministic:
                yield (score := max(score, reward))
        now, sample, reward = heapq.heappop(running)
        study.apply(Added(np.array([sample]), np.array([reward])))
        if not task.deterministic:
            if done % _BEST_EVERY == _BEST_EVERY - 1 or not done:
                best = searcher.best(study.rows)
                assert best is not None
                score = float(task.reward(best.sample))
            yield score
