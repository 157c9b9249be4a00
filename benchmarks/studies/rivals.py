"""The rivals. Each gives [settings, budgets]: the true reward of the row that it recommends.

None pays twice for a row of a deterministic reward.
"""

import copy
import itertools

import numpy as np
import optuna
from numpy.random import Generator

from benchmarks.landscapes import Floats, Integers
from benchmarks.studies.tasks import Task, spread

RLOO_RATES = tuple(itertools.product((0.1, 0.2, 0.4, 0.8), (0.5, 0.9)))
RLOO_SAMPLES = (2, 4, 8)
# Starting temperatures, in standard deviations of the reward. Each falls tenfold over the run.
TEMPERATURES = (0.01, 0.03, 0.1, 0.3, 1.0)
# A method that keeps drawing known rows is stopped after this many draws for each evaluation.
_DRAWS_PER_EVALUATION = 8


class Account:
    """One run's evaluations of a deterministic reward."""

    def __init__(self) -> None:
        self.known: dict[bytes, float] = {}

    def scores(self, budgets: tuple[int, ...]) -> list[float]:
        rewards = list(self.known.values())
        return [max(rewards[:budget]) for budget in budgets]


def _pay(task: Task, accounts: list[Account], rows: Integers) -> Floats:
    """Rewards for `rows` [accounts, n, D], evaluated in one batch."""
    keys = [[row.tobytes() for row in block] for block in rows.astype(np.uint8)]
    new = [
        (run, place)
        for run, account in enumerate(accounts)
        for place, key in enumerate(keys[run])
        if key not in account.known
    ]
    if new:
        for (run, place), reward in zip(new, task.reward(rows[*np.transpose(new)]), strict=True):
            accounts[run].known[keys[run][place]] = float(reward)
    return np.array([[a.known[key] for key in own] for a, own in zip(accounts, keys, strict=True)])


def rloo(task: Task, budgets: tuple[int, ...], rng: Generator) -> Floats:
    return np.concatenate([_rloo(task, budgets, rng, samples) for samples in RLOO_SAMPLES])


def rloo_sharing_minibatches(task: Task, budgets: tuple[int, ...], rng: Generator) -> Floats:
    """The rows of one step meet the same noise, so the baseline cancels much of it."""
    return np.concatenate([_rloo(task, budgets, rng, n, shared=True) for n in RLOO_SAMPLES])


def _observe_alike(task: Task, rows: Integers, rng: Generator) -> Floats:
    """Each of `rows` [runs, n, D] starts from the same random state as the others of its run."""
    (state,) = rng.spawn(1)
    return np.stack([task.observe(row, copy.deepcopy(state)) for row in rows.swapaxes(0, 1)], 1)


def _rloo(
    task: Task, budgets: tuple[int, ...], rng: Generator, samples: int, shared: bool = False
) -> Floats:
    """RLOO under Adam from uniform logits, at every rate at once. A bit has one logit."""
    rate, beta = np.transpose(RLOO_RATES)[..., None, None]
    values = np.arange(max(task.sizes))
    logits = np.where(values < np.array(task.sizes)[:, None], 0 * rate, -np.inf)
    learns = values > 0 if len(values) == 2 else True
    first, second = np.zeros_like(logits), np.zeros_like(logits)
    accounts, modes = [Account() for _ in RLOO_RATES], []
    draws = budgets[-1] * (_DRAWS_PER_EVALUATION if task.deterministic else 1)
    for step in range(1, draws // samples + 1):
        p = np.exp(logits - logits.max(-1, keepdims=True))
        p /= p.sum(-1, keepdims=True)
        uniform = rng.random((len(p), samples, len(task.sizes), 1))
        rows = (uniform > p.cumsum(-1)[:, None, :, :-1]).sum(-1)
        if task.deterministic:
            going = [run for run, a in enumerate(accounts) if len(a.known) < budgets[-1]]
            if not going:
                break
            rewards = np.zeros(rows.shape[:2])
            rewards[going] = _pay(task, [accounts[run] for run in going], rows[going])
        else:
            rewards = _observe_alike(task, rows, rng) if shared else task.observe(rows, rng)
        advantages = (rewards - rewards.mean(1, keepdims=True)) / (samples - 1)
        gradient = np.einsum("rn,rndk->rdk", advantages, rows[..., None] == values) * learns
        first = beta * first + (1 - beta) * gradient
        second = 0.999 * second + 0.001 * gradient**2
        logits += rate * first / (1 - beta**step) / (np.sqrt(second / (1 - 0.999**step)) + 1e-8)
        modes.append(logits.argmax(-1))
    if task.deterministic:
        return np.array([account.scores(budgets) for account in accounts])
    return task.reward(np.stack([modes[budget // samples - 1] for budget in budgets], 1))


def annealing(task: Task, budgets: tuple[int, ...], rng: Generator) -> Floats:
    """One variable changes at a time. There is a cooling schedule for each budget."""
    start, length = np.transpose(list(itertools.product(TEMPERATURES, budgets)))
    start, sizes, chains = start * spread(task), np.array(task.sizes), np.arange(len(start))
    accounts = [Account() for _ in chains]
    rows = rng.integers(sizes, size=(len(chains), len(sizes)))
    rewards = _pay(task, accounts, rows[:, None])[:, 0]
    for _ in range(_DRAWS_PER_EVALUATION * budgets[-1]):
        spent = np.array([len(account.known) for account in accounts]) / length
        if not len(going := chains[spent < 1]):
            break
        moved, variable = rows[going], rng.integers(len(sizes), size=len(going))
        at = np.arange(len(going)), variable
        moved[at] = (moved[at] + rng.integers(1, sizes[variable])) % sizes[variable]
        offered = _pay(task, [accounts[chain] for chain in going], moved[:, None])[:, 0]
        temperature = start[going] * 0.1 ** spent[going]
        taken = rewards[going] - offered <= temperature * rng.exponential(size=len(going))
        rows[going[taken]], rewards[going[taken]] = moved[taken], offered[taken]
    return np.array([account.scores(budgets) for account in accounts])


def tpe(task: Task, budgets: tuple[int, ...], rng: Generator) -> Floats:
    """Optuna's default sampler, told which variables are ordered."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    sampler = optuna.samplers.TPESampler(seed=int(rng.integers(2**31)))
    study, account = optuna.create_study(direction="maximize", sampler=sampler), Account()
    space = {
        f"x{variable}": optuna.distributions.IntDistribution(0, size - 1)
        if ordered
        else optuna.distributions.CategoricalDistribution(range(size))
        for variable, (size, ordered) in enumerate(zip(task.sizes, task.ordered, strict=True))
    }
    # A trial's time grows with the trials before it, so repeats are allowed fewer draws.
    for _ in range(3 * budgets[-1]):
        trial = study.ask(space)
        row = np.array([[[trial.params[name] for name in space]]])
        study.tell(trial, _pay(task, [account], row).item())
        if len(account.known) == budgets[-1]:
            break
    return np.array([account.scores(budgets)])
