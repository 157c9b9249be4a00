"""Changing the number of a problem's rows: more for `precision`, fewer when some have no reward."""

import torch
from torch import Tensor

from gradmill_engine.estimators.auto.draws import Choices, Draws, as_rows, draws_of
from gradmill_engine.estimators.auto.race import continue_race
from gradmill_engine.estimators.auto.tilted import Tilt, tilted, weigh_tilted
from gradmill_engine.interface import Context, Rows
from gradmill_engine.randomness.noise import Noise
from gradmill_protocol.catalog.auto_costs import Recipe

# Each row is predicted from the others, and an error bar needs a few such errors.
LEAST_ROWS = 4


def extend(recipe: Recipe, context: Context, noise: Noise, earlier: Rows) -> Rows:
    is_race = recipe.draws == "race"
    add = continue_race if is_race else _add_tilted
    return as_rows(
        add(context.choices, noise, draws_of(earlier), context.samples), distinct=is_race
    )


def subset(recipe: Recipe, context: Context, rows: Rows, places: Tensor) -> Rows:
    """The rows that are left stand in for as much as all did."""
    draws = draws_of(rows)
    own, others, omitted = (each.gather(1, places) for each in draws[1:4])
    share = (others > 0).sum(1, keepdim=True) / (draws.others > 0).sum(1, keepdim=True).double()
    share = torch.where(share > 0, share, 1.0)
    others /= share
    if recipe.draws == "race":
        # A lost outcome's own probability is left to the surrogate.
        omitted, risk = torch.zeros_like(omitted), others * (own + others)
    else:
        own *= (draws.own.sum(1, keepdim=True) / own.sum(1, keepdim=True)).nan_to_num_(0, 0)
        risk = (own + others).square()
    omitted[:, -1] += omitted.sum(1) == 0
    omitted /= omitted.sum(1, keepdim=True)
    samples = draws.samples.take_along_dim(places[..., None], 1)
    left = Draws(samples, own, others, omitted, risk, draws.effort * share[:, 0])
    return as_rows(left, distinct=recipe.draws == "race", replicates=recipe.replicates)


def on_the_mode(rows: Rows) -> Tensor:
    """[B, N]: which of the tilted rows were set there. A mode that weighs no more than two other
    rows is not marked, since the interval allows for missing that much."""
    draws = draws_of(rows)
    heavy = draws.own.sum(1, keepdim=True) > 2 * draws.others.amax(1, keepdim=True)
    return heavy & (draws.own > 0)


def _add_tilted(policy: Choices, noise: Noise, earlier: Draws, total: int) -> Draws:
    """The new rows come from the same stratum: all outcomes, or all but the mode."""
    tilt, backend = Tilt(policy), policy.backend
    at_mode = backend.view(earlier.own) > 0
    before = at_mode.sum(1)[:, None]
    mode_rows = ((total * tilt.mode_share).round() - before).clip(1, None) * (before > 0)
    later = tilted(policy, noise, total - at_mode.shape[1], mode_rows)
    samples = torch.cat([earlier.samples.to(later.samples.dtype), later.samples], 1)
    at_mode = backend.xp.concatenate([at_mode, backend.view(later.own) > 0], 1)
    return weigh_tilted(tilt, samples, at_mode)
