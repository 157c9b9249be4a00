"""The table of savings."""

from functools import cache, partial

import numpy as np

from benchmarks.landscapes import Floats
from benchmarks.studies import measuring, ours, tasks
from benchmarks.studies.gradient import train

WORKERS = 8
_HEADINGS = {
    "rloo": "tuned RLOO",
    "shared": "tuned RLOO, one minibatch a step",
    "tpe": "TPE",
    "annealing": "annealing",
}
_DETERMINISTIC_RIVALS = ("rloo", "tpe", "annealing")


@cache
def _rival(name: str, rival: str, instances: range) -> Floats:
    # TPE takes ten times as long as the others, so it runs on half of the larger instances.
    if rival == "tpe" and name != "svc":
        instances = instances[: (len(instances) + 1) // 2]
    return measuring.rival_scores(name, rival, instances, tasks.budgets(name))


def _saving(name: str, study: Floats, rival: Floats) -> float:
    return measuring.geometric_mean(measuring.savings(study, rival, tasks.budgets(name)))


def _cell(name: str, study: Floats, rival: Floats) -> str:
    """The mean saving, or where the study never reached a score, the figures at each budget."""
    if not np.isnan(saving := _saving(name, study, rival)):
        return f"{saving:.2f}"
    budgets = tasks.budgets(name)
    own = study[: len(rival), np.array(budgets) - 1].mean(0)
    each = zip(
        budgets, measuring.savings(study, rival, budgets), own, rival.mean(0).max(0), strict=True
    )
    return "; ".join("at {}: {:.2f}, score {:.3f} against {:.3f}".format(*at) for at in each)


@cache
def _table(
    names: tuple[str, ...], rivals: tuple[str, ...], instances: range, workers: int
) -> Floats:
    """Prints it once, and gives the geometric mean saving over each rival."""
    print(f"\n| {workers} at a time |", " | ".join(_HEADINGS[rival] for rival in rivals), "|")
    print("|---" * (len(rivals) + 1) + "|")
    figures = []
    for name in names:
        scores = [_rival(name, rival, instances) for rival in rivals]
        study = measuring.study_scores(
            name, instances, scores, partial(ours.search, workers=workers)
        )
        figures.append([_saving(name, study, rival) for rival in scores])
        cells = (_cell(name, study, rival) for rival in scores)
        print(f"| {name} |", " | ".join(cells), "|", flush=True)
    means = np.array([measuring.geometric_mean(column) for column in np.transpose(figures)])
    print("| geometric mean |", " | ".join(f"{mean:.2f}" for mean in means), "|", flush=True)
    return means


def deterministic(instances: range) -> None:
    _table(tasks.DETERMINISTIC, _DETERMINISTIC_RIVALS, instances, 1)
    _table(("svc",), ("tpe",), instances, 1)


def noisy(instances: range) -> None:
    for noise in tasks.NOISES:
        _table(tuple(f"{name}~{noise}" for name in tasks.SYNTHETIC), ("rloo",), instances, 1)


def minibatch(instances: range) -> None:
    _table(("noisy digits",), ("rloo", "shared"), instances, 1)


def parallel(instances: range) -> None:
    alone, together = (
        _table(tasks.DETERMINISTIC, _DETERMINISTIC_RIVALS, instances, workers)
        for workers in (1, WORKERS)
    )
    print("| share kept |", " | ".join(f"{share:.2f}" for share in together / alone), "|")


def gradient(instances: range) -> None:
    """A policy may settle under the rival's score, so each budget is shown by itself."""
    print("\n| auto with a study | Evaluations | Its score | Tuned RLOO's | Saving |")
    print("|---" * 5 + "|")
    for name in ("wine", "digits"):
        budgets, rloo = tasks.budgets(name), _rival(name, "rloo", instances)
        trained = measuring.study_scores(name, instances, [rloo], train)
        figures = budgets, rloo.mean(0).max(0), measuring.savings(trained, rloo, budgets)
        for budget, rival, saving in zip(*figures, strict=True):
            ours_then = f"{trained[:, budget - 1].mean():.4f}" if budget <= trained.shape[1] else ""
            print(f"| {name} | {budget} | {ours_then} | {rival:.4f} | {saving:.2f} |", flush=True)
