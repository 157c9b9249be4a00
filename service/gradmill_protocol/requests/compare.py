"""The body of /v1/compare."""

from typing import Annotated

from pydantic import Field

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
