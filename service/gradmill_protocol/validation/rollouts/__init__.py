"""Requests to /v1/rollouts, in the layouts that RL libraries hold their buffers in."""

from gradmill_protocol.validation.rollouts.request import read_rollouts

__all__ = ["read_rollouts"]
