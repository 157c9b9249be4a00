"""`auto`: the least error for each reward evaluation, without bias."""

from dataclasses import replace

from gradmill_engine.estimators import exact, rloo
from gradmill_engine.method import Method
from gradmill_protocol.layout import CHOICES
from gradmill_protocol.work import Estimate, Tables

_EXACT = replace(exact.METHOD, reported_as="exact", label="exact")
_RLOO = replace(rloo.METHOD, reported_as="rloo", label="rloo")


def choose(estimate: Estimate) -> Method:
    if isinstance(estimate.reward, Tables):
        return _EXACT
    enumerable = estimate.policy.layout.distribution in CHOICES
    return _EXACT if enumerable and exact.covers_support(estimate) else _RLOO
