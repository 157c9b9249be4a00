"""Estimators that choose distinct outcomes, and enumerate them wherever `samples` allows it."""

from dataclasses import replace
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from gradmill_engine.distributions.base import per_entry
from gradmill_engine.distributions.categorical import Categorical
from gradmill_engine.distributions.inverse_cdf import invert_cdf
from gradmill_engine.estimators import exact
from gradmill_engine.estimators.parts.race import SetIntegral, run_race
from gradmill_engine.estimators.parts.rows import by_replicate
from gradmill_engine.interface import Context, Estimator, Feedback, Findings, Plan, Rows, Summary
from gradmill_engine.randomness import Noise
from gradmill_engine.reductions import SampleMean
from gradmill_protocol.catalog.costs import count_window
from gradmill_protocol.catalog.estimators import CATALOG
from gradmill_protocol.work.estimates import Estimate
from gradmill_protocol.work.layout import NEGLIGIBLE_GAP, Policy

_MASS_OUTSIDE_WINDOW = 1e-17


class Beam:
    """The k likeliest joint outcomes, and draws from all the others.

    For independent variables a beam search is exact. With prefixes and categories both sorted,
    prefix i can keep category j only if (i + 1)(j + 1) ≤ k, so a step looks at about k log k
    candidates. What each prefix does not keep is a tail of the sorted categories, and those tails,
    over all steps, divide up the outcomes that were left out.
    """

    def __init__(self, categorical: Categorical, k: int) -> None:
        self._order = categorical.by_probability
        self._last_ranks = categorical.allowed.sum(2, keepdim=True) - 1
        ordered = categorical.log_probs.gather(2, self._order)
        # Entry j is the log-mass of the categories from rank j on.
        self._tails = pad(ordered.flip(2).logcumsumexp(2).flip(2), (0, 1), value=-torch.inf)
        parents, ranks = _candidates(k, min(k, ordered.shape[2]), ordered.device)
        prefixes = pad(ordered.new_zeros(len(ordered), 1), (0, k - 1), value=-torch.inf)
        steps = []
        for variable in ordered.unbind(1):
            # Stable, so that among equals a prefix keeps its earlier categories.
            values, picks = (prefixes[:, parents] + variable[:, ranks]).sort(
                dim=1, descending=True, stable=True
            )
            steps.append((prefixes, picks[:, :k].clone()))
            prefixes = values[:, :k].clone()
        self.log_probs = prefixes
        """[B, k], likeliest first, and -inf once the support has run out."""
        before, picks = (torch.stack(part, 1) for part in zip(*steps, strict=True))
        self._parents, self._ranks = parents[picks], ranks[picks]
        self._kept = torch.zeros_like(picks).scatter_add_(2, self._parents, torch.ones_like(picks))
        self._dropped = (before + self._tails.gather(2, self._kept)).flatten(1)

    @property
    def log_mass_outside(self) -> Tensor:
        """[B], summed from what was left out, so that it is right when it is tiny."""
        return self._dropped.logsumexp(1)

    def outcomes(self) -> Tensor:
        """[B, k, D]."""
        problems, variables, k = self._ranks.shape
        ends = torch.arange(k, device=self._ranks.device).expand(problems, k)
        return self._trace(ends, torch.full_like(ends, variables), torch.zeros_like(self._ranks))

    def draw_outside(self, noise: Noise) -> Tensor:
        """[B, R, D]: one draw for each replicate. It means nothing where nothing is outside."""
        _, variables, k = self._ranks.shape
        masses = self._dropped.softmax(1).nan_to_num_(1.0)
        branch = invert_cdf(masses[:, None], noise.uniform(1))[..., 0]
        depth, prefix = branch // k, branch % k
        here = torch.arange(variables, device=branch.device)[:, None] == depth[:, None]
        lowest_rank = here * self._kept.flatten(1).gather(1, branch)[:, None]
        levels = noise.exponential(variables).mT - self._tails.gather(2, lowest_rank)
        edges = -self._tails[..., 1:-1]
        return self._trace(
            prefix, depth, torch.searchsorted(edges, levels.contiguous(), right=True)
        )

    def _trace(self, prefix: Tensor, depth: Tensor, ranks: Tensor) -> Tensor:
        """Write prefixes of `depth` variables over ranks [B, D, N]; return categories [B, N, D]."""
        for variable in reversed(range(ranks.shape[1])):
            inside = variable < depth
            own = self._ranks[:, variable].gather(1, prefix)
            ranks[:, variable] = torch.where(inside, own, ranks[:, variable])
            prefix = torch.where(inside, self._parents[:, variable].gather(1, prefix), prefix)
        # Rows past the end of the support must still lie inside a table.
        return self._order.gather(2, ranks.minimum(self._last_ranks)).mT


@lru_cache(maxsize=8)
def _candidates(k: int, categories: int, device: torch.device) -> tuple[Tensor, Tensor]:
    counts = np.minimum(k // np.arange(1, k + 1), categories)
    parents = np.repeat(np.arange(k), counts)
    ranks = np.arange(len(parents)) - (counts.cumsum() - counts)[parents]
    return torch.tensor(parents, device=device), torch.tensor(ranks, device=device)


def ask_sum_and_sample(context: Context, noise: Noise, width: int | None = None) -> Rows:
    """`width` is that of the window, for counts."""
    replicates, window = context.replicates, None
    if width is None:
        table = context.choices.categorical
    else:
        counts = context.counts
        table = counts.tabulate(window := counts.window(width))
    beam = Beam(table, context.samples - replicates)
    indices = torch.cat([beam.outcomes(), beam.draw_outside(noise)], 1)
    outside = beam.log_mass_outside[:, None].expand(-1, replicates)
    return Rows(
        context.choices.as_samples(indices) if window is None else window.gather(1, indices),
        torch.cat([beam.log_probs.exp(), outside.exp() / replicates], 1),
        live=torch.cat([beam.log_probs, outside], 1) > -torch.inf,
        memo={"shares": beam.log_probs.softmax(1)},
    )


def tell_sum_and_sample(context: Context, rows: Rows, feedback: Feedback) -> Findings:
    """Sum-and-sample: sum over the likeliest outcomes C, and sample the rest (Liu et al. 2019).

        g = Σ_{x in C} p(x) (f(x) - b) score(x) + (1 - p(C)) (f(y) - b) score(y)

    y is drawn from outside C, and b is the mean reward on C. It is poor unless C holds nearly all
    the mass, which `details.mass_evaluated` reports. Counts are taken from a window that leaves out
    less than 1e-17 of each variable's mass, as any sampler with 53-bit uniforms does.

    Bias: none.
    Cost: 1 evaluation for each of `replicates`; the rest of `samples` is C, which they share.
    Shapes: logits [B, D] or [B, D, K], rows [B, samples, D], with C first.

    >>> logits, table = [9, 8, 7, 0, 0, 0, 0, 0, 0], [3, 0, 0, 1, 2, 3, 4, 5, 6]
    >>> reply = client.estimate(logits, table=table, estimator="sum_and_sample", samples=7)
    >>> reply.gradient[:3].round(2)
    array([ 0.67, -0.49, -0.18])
    """
    assert rows.samples is not None and isinstance(rows.weights, Tensor)
    distribution, replicates = context.distribution, context.replicates
    summed, drawn = slice(-replicates), slice(-replicates, None)
    rewards = feedback.rewards - feedback.rewards[:, :1]
    baseline = (rows.memo["shares"] * rewards[:, summed]).sum(1, keepdim=True)
    terms = rows.weights * (rewards - baseline)
    summary = SampleMean.of_scores(
        distribution, rows.samples[:, drawn, None], terms[:, drawn, None] * replicates
    ).summarise()
    certain = distribution.weighted_score(rows.samples[:, summed], terms[:, summed])
    of_reward = terms[:, drawn].var(1) * replicates if replicates > 1 else None
    # Even when C is a whole window of counts, the counts beyond it have not been seen.
    is_count = distribution.layout.family.is_count
    unseen_share = rows.weights[:, -1] + (_MASS_OUTSIDE_WINDOW if is_count else 0.0)
    return Findings(
        replace(
            summary,
            gradient=summary.gradient + certain,
            unseen_draws=1 / unseen_share,
            expected_reward_variance=of_reward,
            details={"mass_evaluated": rows.weights[:, summed].sum(1).clamp_(max=1)},
        )
    )


def choose_sum_and_sample(estimate: Estimate) -> Estimator:
    policy = estimate.policy
    width = count_window(policy) if policy.layout.family.is_count else None
    return _or_enumeration(
        Estimator(partial(ask_sum_and_sample, width=width), tell_sum_and_sample, _plan_shares),
        estimate,
    )


def ask_unordered_set(context: Context, noise: Noise) -> Rows:
    distribution = context.choices
    race = run_race(distribution.categorical.log_probs, noise, context.plan.rows)
    integral = SetIntegral(race.log_probs, race.log_mass_outside)
    window = integral.find_window()
    density, weights = integral.rule(window)
    return Rows(
        distribution.as_samples(race.samples.flatten(1, 2)),
        (density[:, :, None] @ weights).flatten(1) / context.replicates,
        memo={
            "log_probs": race.log_probs,
            "log_outside": race.log_mass_outside,
            "window": window,
            "cutoff": race.log_cutoff.exp().sum(1),
        },
    )


def tell_unordered_set(context: Context, rows: Rows, feedback: Feedback) -> Findings:
    """The unordered set estimator, with its built-in baseline (Kool, van Hoof and Welling 2020,
    arXiv:2002.06043).

        g = Σ_{x in S} score(x) Σ_{y in S} E[a_x a_y] (f(x) - f(y))

    S is drawn without replacement, and `SetIntegral` defines a and the mean. This equals the
    paper's form with leave-one-out ratios, and takes time linear in the size of S.
    `details.mass_evaluated` is the mean mass of a set.

    Bias: none.
    Cost: `replicates` sets share `samples`, and each needs at least 2 evaluations.
    Shapes: logits [B, D] or [B, D, K], rows [B, samples, D], set by set.

    >>> reply = client.estimate([0, 0, 0], table=[0, 3, 15], estimator="unordered_set")
    >>> reply.gradient.round(9), reply.diagnostics.status
    (array([-2., -1.,  3.]), 'exact')
    """
    assert rows.samples is not None
    memo, drawn = rows.memo, context.replicates * context.plan.rows
    log_probs, rewards = memo["log_probs"], by_replicate(context, feedback.rewards[:, :drawn])
    # Measured from the likeliest outcome, whose weight would otherwise drown the others.
    rewards = rewards - rewards.gather(2, log_probs.argmax(2, keepdim=True))
    density, weights = SetIntegral(log_probs, memo["log_outside"]).rule(memo["window"])
    totals, means = weights.sum(3), (weights @ rewards[..., None])[..., 0]
    own, baselines = (((density * part)[:, :, None] @ weights)[:, :, 0] for part in (totals, means))
    samples = by_replicate(context, rows.samples[:, :drawn])
    moments = SampleMean.of_scores(context.distribution, samples, own * rewards - baselines)
    details = {"mass_evaluated": log_probs.exp().sum(2).mean(1).clamp_(max=1)}
    # By time t, a race has seen what t independent draws would.
    return Findings(replace(moments.summarise(), unseen_draws=memo["cutoff"], details=details))


def choose_unordered_set(estimate: Estimate) -> Estimator:
    return _or_enumeration(Estimator(ask_unordered_set, tell_unordered_set, _plan_shares), estimate)


def _plan_shares(estimate: Estimate) -> Plan:
    """`replicates` equal shares of `samples`, which are chosen all at once."""
    replicates = estimate.options["replicates"]
    cost = CATALOG[estimate.estimator].cost(estimate.policy, estimate.options)
    elements = cost.work(estimate.samples) // replicates
    return Plan(replicates, estimate.samples // replicates, elements, divisible=False)


def _or_enumeration(sampling: Estimator, estimate: Estimate) -> Estimator:
    """Masks can leave a batch with problems of both kinds."""
    if exact.covers_support(estimate):
        return replace(exact.ESTIMATOR, label="enumeration")
    if _smallest_support(estimate.policy) > estimate.samples:
        return replace(sampling, label="sampling")
    return Estimator(
        partial(_ask_both, sampling), partial(_tell_both, sampling), sampling.plan, label="both"
    )


def _smallest_support(policy: Policy) -> float:
    counts = policy.allowed_counts()
    if policy.layout.family.is_bit:
        # As a categorical variable, a bit that is certain to the last digit has one value.
        counts = 1.0 + (np.abs(policy.logits, dtype=float) / policy.temperature < NEGLIGIBLE_GAP)
    with np.errstate(over="ignore"):
        return float(counts.prod(-1).min())


def _ask_both(sampling: Estimator, context: Context, noise: Noise) -> Rows:
    categorical = context.choices.categorical
    drawn, listed = sampling.ask(context, noise), Beam(categorical, context.samples)
    assert drawn.samples is not None and isinstance(drawn.weights, Tensor)
    covered = _is_covered(context)
    live = torch.ones_like(drawn.weights, dtype=torch.bool) if drawn.live is None else drawn.live

    def pick(enumerated: Tensor, sampled: Tensor) -> Tensor:
        spare = context.samples - sampled.shape[1]
        sampled = pad(sampled, (0, 0) * (sampled.ndim - 2) + (0, spare))
        return torch.where(per_entry(covered, sampled), enumerated, sampled)

    return Rows(
        pick(context.choices.as_samples(listed.outcomes()), drawn.samples),
        pick(listed.log_probs.exp(), drawn.weights),
        live=pick(listed.log_probs > -torch.inf, live),
        memo=drawn.memo,
    )


def _tell_both(sampling: Estimator, context: Context, rows: Rows, feedback: Feedback) -> Findings:
    sampled = sampling.tell(context, rows, feedback).moments
    assert isinstance(sampled, Summary) and rows.samples is not None
    covered = _is_covered(context)
    centred = rows.weights * (feedback.rewards - feedback.rewards[:, :1])
    enumerated = context.distribution.weighted_score(rows.samples, centred)
    gradient = torch.where(per_entry(covered, enumerated), enumerated, sampled.gradient)
    details = {"mass_evaluated": sampled.details["mass_evaluated"].masked_fill(covered, 1.0)}
    return Findings(replace(sampled, gradient=gradient, exact=covered, details=details))


def _is_covered(context: Context) -> Tensor:
    allowed = context.choices.categorical.allowed
    return allowed.sum(-1, dtype=torch.float64).prod(-1) <= context.samples
