"""The body of /v1/compare and /v1/compare/jobs."""

from typing import Annotated

from pydantic import Field

from gradmill_protocol.requests.common import Count
from gradmill_protocol.requests.estimates import (
    EstimateRequest,
    EstimatorChoice,
)
from gradmill_protocol.wire.fields import Numeric


class CompareRequest(EstimateRequest):
    estimators: Annotated[list[EstimatorChoice], Field(min_length=1, max_length=64)] | None = Field(
        default=None, description="By default, every estimator that suits the request."
    )
    repeats: Annotated[int, Field(ge=2, le=10_000), Numeric] = Field(
        default=20, description="Independent estimates from each estimator."
    )
    smaller_samples: Annotated[list[Count], Field(max_length=8)] | None = Field(
        default=None, description="Budgets under `samples` at which to measure too, for a curve."
    )
    black_box: bool = Field(
        default=False,
        description="Rehearse on a table: the estimators see only its rewards, as of a callback.",
    )
