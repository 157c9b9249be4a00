"""Advantages and gradients for episodes that the caller has already played."""

from gradmill_engine.rollouts.run import RolloutsRun

__all__ = ["RolloutsRun"]
