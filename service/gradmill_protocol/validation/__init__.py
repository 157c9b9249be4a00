"""Requests are validated once, here, so that nothing invalid is queued and the API needs no torch.

Each reader takes a decoded body and returns work, or raises InvalidRequest.
"""

from gradmill_protocol.validation.budget import check_memory
from gradmill_protocol.validation.compare import read_compare
from gradmill_protocol.validation.estimate import read_ask, read_estimate
from gradmill_protocol.validation.ppo import read_ppo
from gradmill_protocol.validation.rollouts.request import read_rollouts
from gradmill_protocol.validation.tell import parse_tell, read_tell

__all__ = [
    "check_memory",
    "parse_tell",
    "read_ask",
    "read_compare",
    "read_estimate",
    "read_ppo",
    "read_rollouts",
    "read_tell",
]
