"""Distributions, estimators, table rewards and diagnostics. Synchronous, and free of I/O."""

from gradmill_engine.backend.devices import is_out_of_memory, select_device
from gradmill_engine.estimation.comparison import Comparison
from gradmill_engine.estimation.estimation import Estimation
from gradmill_engine.estimation.fusing import fuse_key, may_fuse
from gradmill_engine.estimation.loop import (
    estimate_from_function,
    estimate_from_tables,
    start_estimation,
)
from gradmill_engine.estimation.placement import Devices, warm_up
from gradmill_engine.estimation.questions import Answer, Question
from gradmill_engine.rollouts.calculation import Calculation
from gradmill_engine.search.search import Search

__all__ = [
    "Answer",
    "Calculation",
    "Comparison",
    "Devices",
    "Estimation",
    "Question",
    "Search",
    "estimate_from_function",
    "estimate_from_tables",
    "fuse_key",
    "is_out_of_memory",
    "may_fuse",
    "select_device",
    "start_estimation",
    "warm_up",
]
