"""Estimators that take the reward's gradient at plain draws."""

from gradmill_engine.estimators.parts.relaxation import relaxation_of
from gradmill_engine.estimators.parts.rows import draw_groups
from gradmill_engine.interface import Context, Rows
from gradmill_engine.randomness.noise import Noise


def draw_corners(context: Context, noise: Noise) -> Rows:
    rows = draw_groups(context, noise)
    assert rows.samples is not None
    rows.points = relaxation_of(context.choices).corners(rows.samples)
    return rows
