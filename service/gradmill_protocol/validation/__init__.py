"""Requests are validated once, here, so that nothing invalid is queued and the API needs no torch.

Each reader takes a decoded body and returns work, or raises InvalidRequest.
"""

from gradmill_protocol.validation.budget import check_memory as check_memory
from gradmill_protocol.validation.compare import read_compare as read_compare
from gradmill_protocol.validation.estimate import read_ask as read_ask
from gradmill_protocol.validation.estimate import read_estimate as read_estimate
from gradmill_protocol.validation.ppo import read_ppo as read_ppo
from gradmill_protocol.validation.rollouts import read_rollouts as read_rollouts
from gradmill_protocol.validation.tell import parse_tell as parse_tell
from gradmill_protocol.validation.tell import read_tell as read_tell
