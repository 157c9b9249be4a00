"""Studies in this process, with no server."""

import math

import numpy as np

from gradmill_engine import Search
from gradmill_protocol.studies.rows import Definition
from gradmill_protocol.studies.study import Added, Head, Study, Suggested


def study_of(sizes, *, deterministic=True, ordered=False, samples=None, rewards=None):
    definition = Definition(tuple(sizes), deterministic, (ordered,) * len(sizes))
    study = Study(Head("test", definition, "id", 0.0))
    if samples is not None:
        add(study, samples, rewards)
    return study


def add(study, samples, rewards):
    added = Added(np.asarray(samples, study.definition.dtype), np.asarray(rewards, float))
    if new := study.news(added, keep_stored=True):
        study.apply(new)


def search(study, reward, evaluations, rng, count=1):
    """`reward` takes a batch of rows. Returns the `Search`."""
    searcher = Search(study.definition)
    for _ in range(evaluations // count):
        samples = searcher.suggest(study.rows, study.pending(0), count, rng)
        study.apply(Suggested(samples, math.inf))
        add(study, samples, reward(samples.astype(int)))
    return searcher
