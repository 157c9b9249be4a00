"""The pathwise, or reparameterisation, gradient (Kingma and Welling 2013, arXiv:1312.6114).

    g = f'(z) dz/dθ,  with z held at its quantile

For a normal variable dz/dθ is (1, z - mean). For gamma and beta it comes from the CDF.

Bias: none for a reward that is continuous. A jump is invisible to it.
Cost: 1 evaluation a replicate, with its gradient.
Shapes: logits [B, D, 2], points [B, R, D].

>>> normal = {"logits": [3.0, 0.0], "distribution": "normal", "differentiable": True}
>>> squared = lambda z: (z**2, 2 * z)
>>> client.estimate(**normal, reward=squared, estimator="pathwise", samples=16384).gradient.round()
array([6., 2.])
"""

import torch

from gradmill_engine.distributions import Reals
from gradmill_engine.interface import Context, Estimator, Feedback, Findings, Rows
from gradmill_engine.randomness import Noise
from gradmill_engine.reductions import SampleMean

# A kink, such as a penalty's edge, changes a slope by more than a smooth tail does.
UNSEEN_STEEPNESS = 2


def ask(context: Context, noise: Noise) -> Rows:
    return Rows(None, 1 / context.plan.replicates, context.distribution.sample(noise))


def tell(context: Context, rows: Rows, feedback: Feedback) -> Findings:
    reals = context.distribution
    assert isinstance(reals, Reals) and feedback.gradients is not None and rows.points is not None
    slopes = feedback.gradients * reals.value_slope(rows.points)
    gradients = slopes[..., None] * reals.velocity(rows.points)
    # An undrawn tail is judged by this variable's steepest draw, or by the other variables'. Over
    # the score's scale, that is in the reward's units.
    steepest = gradients.abs() / reals.score_scale[:, None]
    reach = UNSEEN_STEEPNESS * torch.maximum(steepest, steepest.mean((2, 3), keepdim=True)).amax(1)
    largest = {"unseen_reward": reach, "sensitivity": reals.score_scale}
    return Findings(SampleMean.of(gradients, largest=largest))


ESTIMATOR = Estimator(ask, tell)
