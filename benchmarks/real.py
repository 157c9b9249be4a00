"""Real problems, on data that ships with scikit-learn.

    task = load("digits", seed=0)     the seed splits the data; wine has no split
    task.sizes, task.ordered          each variable's number of values, and whether in order
    task.reward(rows)                 the true reward of integer rows [..., D]
    task.observe(rows, rng)           what an optimiser sees: the same, unless the task is noisy
    policy_problem("wine", "mid")     the task under a policy, as a `Problem`

Wine is small enough to enumerate, so its `Problem` has an exact gradient.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike
from sklearn.datasets import load_breast_cancer, load_digits, load_wine
from sklearn.model_selection import train_test_split
from sklearn.svm import SVC

from benchmarks.landscapes import Floats, Integers, Landscape, Tables
from benchmarks.problems import JITTER, MODE_LOG_ODDS, Problem

NAMES = ("wine", "digits", "svc", "noisy digits")

_FEATURE_PRICE = 0.005
_GROUP_PRICE = 0.004
_DIGIT_IMAGES = 300
_MINIBATCH = 32
_SVC_TRAINING_ROWS = 120
_SVC_KERNELS = ("linear", "rbf", "poly")
_SVC_GROUPS = 10
_SVC_PENALTIES = np.logspace(-3, 3, 13)


@dataclass(frozen=True)
class Task:
    name: str
    sizes: tuple[int, ...]
    ordered: tuple[bool, ...]
    score: Callable[[Integers], float]
    """The true reward of one row."""
    noisy_score: Callable[[Integers, Generator], float] | None = None

    @property
    def deterministic(self) -> bool:
        return self.noisy_score is None

    def reward(self, rows: ArrayLike) -> Floats:
        return _for_each(self.score, rows)

    def observe(self, rows: ArrayLike, rng: Generator) -> Floats:
        if (noisy := self.noisy_score) is None:
            return self.reward(rows)
        return _for_each(lambda row: noisy(row, rng), rows)

    def conditional(self, p: Floats) -> Floats:
        raise NotImplementedError(f"{self.name} has too many outcomes for an exact gradient")


@cache
def load(name: str, seed: int = 0) -> Task:
    if name == "wine":
        table = wine_table()
        return Task(name, table.shape, (False,) * table.ndim, lambda row: table[tuple(row)])
    if name == "svc":
        sizes = (len(_SVC_KERNELS), *(2,) * _SVC_GROUPS, _SVC_GROUPS, len(_SVC_PENALTIES))
        return Task(name, sizes, (False,) * (len(sizes) - 2) + (True, True), _Classifier(seed))
    pixels = _Pixels(seed)
    noisy = {"digits": None, "noisy digits": pixels.on_minibatch}[name]
    return Task(name, (2,) * 64, (False,) * 64, partial(pixels.on_images, slice(None)), noisy)


def policy_problem(name: str, regime: str = "flat", seed: int = 0) -> Problem:
    """Wine or digits under logits like those of `problems.make`."""
    task, rng = load(name, seed), np.random.default_rng([seed, *name.encode()])
    bits = len(task.sizes)
    logits = JITTER * rng.normal(size=bits) + MODE_LOG_ODDS[regime] * rng.choice([-1, 1], bits)
    landscape: Landscape = Tables([tuple(range(bits))], [wine_table()]) if name == "wine" else task
    return Problem(name, logits, landscape)


@cache
def wine_table() -> Floats:
    """Leave-one-out accuracy of the nearest neighbour, for every choice of the 13 features."""
    data, labels = load_wine(return_X_y=True)
    data = _standardised(data, data).astype(np.float32)
    count, features = data.shape
    gates = np.indices((2,) * features, np.float32).reshape(features, -1).T
    correct = np.zeros(len(gates))
    for held_out in range(count):
        others = np.arange(count) != held_out
        distances = gates @ np.square(data[others] - data[held_out]).T
        correct += labels[others][distances.argmin(1)] == labels[held_out]
    return np.reshape(correct / count - _FEATURE_PRICE * gates.sum(1, float), (2,) * features)


class _Pixels:
    """Accuracy of the nearest training image, on the chosen pixels."""

    def __init__(self, seed: int) -> None:
        images, labels = load_digits(return_X_y=True)
        chosen = np.random.default_rng(seed).permutation(len(images))[: 2 * _DIGIT_IMAGES]
        # Pixels are small integers, so float32 distances are exact.
        self._training, self._validation = np.split(images[chosen].astype(np.float32), 2)
        self._training_labels, self._validation_labels = np.split(labels[chosen], 2)

    def on_images(self, images: slice | Integers, gates: Integers) -> float:
        kept = np.flatnonzero(gates)
        training = self._training[:, kept]
        closeness = self._validation[images][:, kept] @ training.T
        closeness -= np.square(training).sum(1) / 2
        correct = self._training_labels[closeness.argmax(1)] == self._validation_labels[images]
        return float(correct.mean() - _FEATURE_PRICE * len(kept))

    def on_minibatch(self, gates: Integers, rng: Generator) -> float:
        return self.on_images(rng.choice(_DIGIT_IMAGES, _MINIBATCH, replace=False), gates)


class _Classifier:
    """Balanced accuracy of a support vector classifier on the breast-cancer data.

    A row is a kernel, ten gates, the number of principal components less 1, and the step of C.
    A gate passes the mean, the spread and the worst value of one measurement.
    """

    def __init__(self, seed: int) -> None:
        data, labels = load_breast_cancer(return_X_y=True)
        training, validation, self._training_labels, self._validation_labels = train_test_split(
            data, labels, train_size=_SVC_TRAINING_ROWS, stratify=labels, random_state=seed
        )
        self._training = _standardised(training, training)
        self._validation = _standardised(validation, training)
        self._known: dict[bytes, float] = {}

    def __call__(self, row: Integers) -> float:
        if (key := row.tobytes()) not in self._known:
            self._known[key] = self._accuracy(row) - _GROUP_PRICE * float(row[1:-2].sum())
        return self._known[key]

    def _accuracy(self, row: Integers) -> float:
        kept = np.flatnonzero(np.tile(row[1:-2], 3))
        if not len(kept):
            return 0.5
        training = self._training[:, kept]
        components = np.linalg.svd(training, full_matrices=False).Vh[: row[-2] + 1].T
        model = SVC(kernel=_SVC_KERNELS[row[0]], C=_SVC_PENALTIES[row[-1]])
        model.fit(training @ components, self._training_labels)
        labels = self._validation_labels
        correct = model.predict(self._validation[:, kept] @ components) == labels
        return float(correct[labels == 0].mean() + correct[labels == 1].mean()) / 2


def _standardised(data: Floats, reference: Floats) -> Floats:
    return np.asarray((data - reference.mean(0)) / reference.std(0))


def _for_each(score: Callable[[Integers], float], rows: ArrayLike) -> Floats:
    rows = np.asarray(rows, dtype=np.int64)
    scores = [score(row) for row in rows.reshape(-1, rows.shape[-1])]
    return np.array(scores, dtype=np.float64).reshape(rows.shape[:-1])
