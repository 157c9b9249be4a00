"""Every kind of work that travels from a route through the queue to the engine."""

from typing import TypeAlias

from gradmill_protocol.work.compare import Compare
from gradmill_protocol.work.estimates import Ask, Estimate, Tell
from gradmill_protocol.work.rollouts import Ppo, Rollouts
from gradmill_protocol.work.studies import FindBest, Suggest

Work: TypeAlias = Estimate | Ask | Tell | Compare | Rollouts | Ppo | Suggest | FindBest
