"""DisARM (Dong, Mnih and Tucker 2020, arXiv:2006.10680): for an antithetic pair x and y,
g = (f(x) - f(y)) (x - y) σ(|θ|) / 2.

Unbiased, at two evaluations for each replicate.
"""

import torch

from gradmill_engine.distributions import Bernoulli
from gradmill_engine.method import Answers, Context, Findings, Method, Rows
from gradmill_engine.moments import ReplicateMoments
from gradmill_engine.noise import Noise


def ask(context: Context, noise: Noise) -> Rows:
    bernoulli: Bernoulli = context.distribution
    uniform = noise.uniform(bernoulli.layout.variables)
    pair = [uniform > bernoulli.complements[:, None], uniform < bernoulli.probs[:, None]]
    return Rows(torch.stack(pair, 2).flatten(1, 2).double(), 0.5 / context.plan.replicates)


def tell(context: Context, rows: Rows, answers: Answers) -> Findings:
    bernoulli: Bernoulli = context.distribution
    assert rows.samples is not None
    gaps = answers.rewards[:, 0::2] - answers.rewards[:, 1::2]
    flips = rows.samples[:, 0::2] - rows.samples[:, 1::2]
    scale = bernoulli.logits.abs().sigmoid()[:, None] / 2
    return Findings(ReplicateMoments.of_gradients(gaps[..., None] * flips * scale))


METHOD = Method(ask, tell)
