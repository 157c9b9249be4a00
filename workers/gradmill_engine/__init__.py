"""Distributions, estimators, table rewards and diagnostics. Synchronous, and free of I/O."""

from gradmill_engine.backend.devices import is_out_of_memory, select_device
from gradmill_engine.rollouts import Calculation
from gradmill_engine.runs.black_box import BlackBoxAnswerer
from gradmill_engine.runs.comparison import Comparison
from gradmill_engine.runs.fusing import fuse_key
from gradmill_engine.runs.loop import (
    Answerer,
    Relay,
    advance,
    estimate_from_function,
    estimate_from_tables,
)
from gradmill_engine.runs.placement import Devices
from gradmill_engine.runs.questions import Answer, Question
from gradmill_engine.runs.run import Run
from gradmill_engine.runs.table_answerer import TableAnswerer
from gradmill_engine.runs.warmup import warm_up
from gradmill_engine.search.search import Search

__all__ = [
    "Answer",
    "Answerer",
    "BlackBoxAnswerer",
    "Calculation",
    "Comparison",
    "Devices",
    "Question",
    "Relay",
    "Run",
    "Search",
    "TableAnswerer",
    "advance",
    "estimate_from_function",
    "estimate_from_tables",
    "fuse_key",
    "is_out_of_memory",
    "select_device",
    "warm_up",
]
