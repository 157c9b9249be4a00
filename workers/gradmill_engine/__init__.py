"""Distributions, estimators, table rewards and diagnostics. Synchronous, and free of I/O."""

from gradmill_engine.backend.devices import select_device
from gradmill_engine.rollouts import RolloutsRun
from gradmill_engine.runs.comparison import Comparison
from gradmill_engine.runs.fusing import fuse_key
from gradmill_engine.runs.questions import Question
from gradmill_engine.runs.run import Run, estimate_from_tables
from gradmill_engine.runs.warmup import warm_up

__all__ = [
    "Comparison",
    "Question",
    "RolloutsRun",
    "Run",
    "estimate_from_tables",
    "fuse_key",
    "select_device",
    "warm_up",
]
