"""Biased estimators that pass the reward's gradient through a relaxation of the draw."""

from functools import partial

import torch
from torch import Tensor

from gradmill_engine.distributions import Counts
from gradmill_engine.estimators.parts.rows import draw_corners
from gradmill_engine.interface import Context, Estimator, Feedback, Findings, Rows
from gradmill_engine.randomness import Noise
from gradmill_engine.reductions import SampleMean
from gradmill_protocol.catalog.costs import count_window
from gradmill_protocol.work.estimates import Estimate

_CUT = 1e-6


def tell_straight_through(context: Context, rows: Rows, feedback: Feedback) -> Findings:
    """Straight-through: a draw is treated as its own mean (Bengio, Léonard and Courville 2013).

        g = J(p) ∇f(y),  J(p) v = p (v - ⟨p, v⟩)

    Bias: yes, unless the reward is linear in each variable taken alone, as a table's extension is.
    Cost: 1 evaluation a replicate, with its gradient.
    Shapes: logits [B, *E], one-hot points [B, R, *E].

    >>> client.estimate([0, 0, 0], table=[0, 3, 15], estimator="straight_through").gradient.round(9)
    array([-2., -1.,  3.])
    """
    assert feedback.gradients is not None
    gradients = context.choices.through_mean(feedback.gradients)
    return Findings(SampleMean.of(gradients))


def tell_reinmax(context: Context, rows: Rows, feedback: Feedback) -> Findings:
    """ReinMax: straight-through, made second order by Heun's method (Liu et al. 2023,
    arXiv:2304.08612).

        g = 2 J((y + softmax(θ / τ)) / 2) ∇f(y) - J(p) ∇f(y) / 2

    `tau` plays no part in how y is drawn.

    Bias: yes, unless the reward is quadratic and `tau` is 1.
    Cost: 1 evaluation a replicate, with its gradient.
    Shapes: logits [B, *E], one-hot points [B, R, *E].

    >>> reply = client.estimate([0, 0, 0], table=[0, 3, 15], estimator="reinmax", samples=4096)
    >>> reply.gradient.round()
    array([-2., -1.,  3.])
    """
    assert rows.points is not None and feedback.gradients is not None
    tempered = context.choices.soften(context.distribution.logits / context.options["tau"])
    halfway = context.choices.pull_back((rows.points + tempered[:, None]) / 2, feedback.gradients)
    gradients = 2 * halfway - context.choices.through_mean(feedback.gradients) / 2
    return Findings(SampleMean.of(gradients))


def ask_gumbel_softmax(context: Context, noise: Noise) -> Rows:
    points = context.choices.soften(context.choices.draw_keys(noise).div_(context.options["tau"]))
    return Rows(None, 1 / context.plan.replicates, points)


def tell_gumbel_softmax(context: Context, rows: Rows, feedback: Feedback) -> Findings:
    """Gumbel-softmax, or Concrete (Jang, Gu and Poole 2016, arXiv:1611.01144; Maddison, Mnih and
    Teh 2016, arXiv:1611.00712; for counts, Joo et al. 2020, arXiv:2003.01847).

        y = softmax((θ + Gumbel noise) / τ),  g = J(y) ∇f(y) / τ

    A count is cut to a range of values c, whose ends take the mass beyond them, and its point is
    ⟨y, c⟩. The paper fixes the range; here each variable gets its own, with at most a millionth of
    the mass beyond each end. `details.cut_mass` is the chance that a draw would have been cut.

    Bias: yes. It is the gradient of the relaxed reward's mean, which `expected_reward` estimates
    too. A lower `tau` trades bias for variance.
    Cost: 1 evaluation a replicate, with its gradient.
    Shapes: logits [B, *E], points [B, R, *E].

    >>> estimator = "gumbel_softmax"
    >>> reply = client.estimate([0, 0, 0], table=[0, 3, 15], estimator=estimator, samples=16384)
    >>> reply.gradient.round(), reply.unbiased
    (array([-1., -1.,  2.]), False)
    """
    return _through_softening(context, rows.points, feedback)


def _ask_counts(context: Context, noise: Noise, width: int) -> Rows:
    distribution = context.counts
    tau, window = context.options["tau"], distribution.window(width)
    masses, scores, cut_mass = _cut_tails(distribution, window)
    keys = noise.gumbel(*masses.shape[1:]).add_(masses.log()[:, None])
    soft, counts = keys.div_(tau).softmax(3), window.mT[:, None]
    points = (soft * counts).sum(3)
    velocity = soft.mul_(counts - points[..., None]).mul_(scores[:, None]).sum(3) / tau
    # Rounding must not carry a point past the end of the support.
    points = points.clamp_(0, distribution.top)
    memo = {"velocity": velocity, "cut_mass": cut_mass}
    return Rows(None, 1 / context.plan.replicates, points, memo=memo)


def _tell_counts(context: Context, rows: Rows, feedback: Feedback) -> Findings:
    assert feedback.gradients is not None
    details = {"cut_mass": rows.memo["cut_mass"]}
    return Findings(SampleMean.of(feedback.gradients * rows.memo["velocity"], details=details))


def _cut_tails(counts: Counts, window: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The masses and the scores of the cut distribution, [B, D, width], and the mass cut, [B]."""
    masses = counts.tabulate(window).probs
    places = torch.arange(masses.shape[2], device=masses.device)
    # The mode's neighbours stay, however rare, or a nearly certain count would get no gradient.
    mode = masses.argmax(2, keepdim=True)
    first = (masses.cumsum(2) <= _CUT).sum(2, keepdim=True).minimum(mode - 1)
    last = ((masses.flip(2).cumsum(2) > _CUT).sum(2, keepdim=True) - 1).maximum(mode + 1)
    homes = places.maximum(first).minimum(last)
    kept = torch.zeros_like(masses).scatter_add_(2, homes, masses)
    flows = torch.zeros_like(masses).scatter_add_(2, homes, masses * counts.score(window).mT)
    cut = (masses * (homes != places)).sum(2)
    return kept, torch.where(kept > 0, flows / kept, 0.0), -cut.neg_().log1p_().sum(1).expm1_()


def choose_gumbel_softmax(estimate: Estimate) -> Estimator:
    if not estimate.policy.layout.family.is_count:
        return Estimator(ask_gumbel_softmax, tell_gumbel_softmax)
    return Estimator(partial(_ask_counts, width=count_window(estimate.policy)), _tell_counts)


def ask_st_gumbel(context: Context, noise: Noise) -> Rows:
    keys = context.choices.draw_keys(noise)
    samples = context.choices.harden(keys)
    memo = {"soft": context.choices.soften(keys / context.options["tau"])}
    return Rows(samples, 1 / context.plan.replicates, context.choices.corners(samples), memo=memo)


def tell_st_gumbel(context: Context, rows: Rows, feedback: Feedback) -> Findings:
    """Straight-through Gumbel-softmax (Jang, Gu and Poole 2016, arXiv:1611.01144).

        z = θ + Gumbel noise,  y = onehot(argmax z),  g = J(softmax(z / τ)) ∇f(y) / τ

    Bias: yes. `gumbel_rao` has the same mean and less variance.
    Cost: 1 evaluation a replicate, with its gradient.
    Shapes: logits [B, *E], one-hot points [B, R, *E].

    >>> estimator = {"name": "st_gumbel", "tau": 0.2}
    >>> reply = client.estimate([0, 0, 0], table=[0, 3, 15], estimator=estimator, samples=8192)
    >>> reply.gradient.round()
    array([-2., -1.,  3.])
    """
    return _through_softening(context, rows.memo["soft"], feedback)


def _through_softening(context: Context, soft: Tensor | None, feedback: Feedback) -> Findings:
    assert soft is not None and feedback.gradients is not None
    slopes = context.choices.pull_back(soft, feedback.gradients)
    return Findings(SampleMean.of(slopes / context.options["tau"]))


def ask_gumbel_rao(context: Context, noise: Noise) -> Rows:
    rows = draw_corners(context, noise)
    assert rows.samples is not None
    keys, _ = context.choices.keys_given(rows.samples, noise, context.options["draws"])
    rows.memo["soft"] = context.choices.soften(keys.div_(context.options["tau"]))
    return rows


def tell_gumbel_rao(context: Context, rows: Rows, feedback: Feedback) -> Findings:
    """Gumbel-Rao: `st_gumbel`, averaged over the noise that would give the same draw (Paulus,
    Maddison and Krause 2020, arXiv:2010.04838).

        g = mean_m J(softmax(z_m / τ)) ∇f(y) / τ,  over `draws` sets of keys z whose argmax is y

    The keys count as constants: a derivative through their sampler would have another mean.

    Bias: that of `st_gumbel`.
    Cost: 1 evaluation a replicate, with its gradient.
    Shapes: logits [B, *E], one-hot points [B, R, *E], keys [B, R, draws, *E].

    >>> estimator = {"name": "gumbel_rao", "tau": 0.2, "draws": 50}
    >>> reply = client.estimate([0, 0, 0], table=[0, 3, 15], estimator=estimator, samples=1024)
    >>> reply.gradient.round()
    array([-2., -1.,  3.])
    """
    assert feedback.gradients is not None
    slopes = context.choices.pull_back(rows.memo["soft"], feedback.gradients[:, :, None]).mean(2)
    return Findings(SampleMean.of(slopes / context.options["tau"]))
