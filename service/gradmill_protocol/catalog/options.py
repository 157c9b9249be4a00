"""Options of estimators, distributions and rollout baselines."""

from typing import Annotated

from pydantic import Field

from gradmill_protocol.wire.fields import Model, Numeric, WirePadded
from gradmill_protocol.wire.tensors import LARGEST_VALUE
from gradmill_protocol.work.layout import DISTRIBUTIONS

SMALLEST_TAU = 1e-6
LARGEST_TAU = 1e6


class NoOptions(Model):
    pass


class ReinforceOptions(Model):
    baseline: Annotated[float, Field(ge=-LARGEST_VALUE, le=LARGEST_VALUE), Numeric] = Field(
        default=0.0,
        description="Taken off each reward. With `state`, where a moving average starts.",
    )


class GroupOptions(Model):
    k: Annotated[int, Field(ge=2, le=2**20), Numeric] = Field(
        default=4, description="Draws in a group. Each group is one replicate."
    )


class SharesOptions(Model):
    replicates: Annotated[int, Field(ge=1, le=2**13), Numeric] = Field(
        default=4, description="Independent repeats that share `samples`. An error bar needs 2."
    )


class RelaxationOptions(Model):
    tau: Annotated[float, Field(ge=SMALLEST_TAU, le=LARGEST_TAU), Numeric] = Field(
        default=1.0,
        description="The relaxation's temperature. Where it is trained, its starting value.",
    )


class GumbelRaoOptions(RelaxationOptions):
    draws: Annotated[int, Field(ge=1, le=2**16), Numeric] = Field(
        default=10, description="Draws of the noise for each sample. They cost no evaluations."
    )


class RankingOptions(Model):
    k: Annotated[int, Field(ge=1, le=2**31), Numeric] = Field(description="Places to fill.")


class BinomialOptions(Model):
    total_count: Annotated[int, Field(ge=1, le=2**30), Numeric] = Field(description="Trials.")


class NegativeBinomialOptions(Model):
    total_count: Annotated[float, Field(ge=1e-6, le=2**30), Numeric] = Field(
        description="Failures at which counting stops."
    )


class GaeOptions(Model):
    values: WirePadded = Field(description="[episodes, steps + 1]: the critic's values.")
    decay: Annotated[float, Field(ge=0, le=1), Numeric] = Field(default=0.95, alias="lambda")


DISTRIBUTION_OPTIONS: dict[str, type[Model]] = dict.fromkeys(DISTRIBUTIONS, NoOptions) | {
    "ranking": RankingOptions,
    "binomial": BinomialOptions,
    "negative_binomial": NegativeBinomialOptions,
}
BASELINE_OPTIONS: dict[str, type[Model]] = {
    "none": NoOptions,
    "rloo": NoOptions,
    "grpo": NoOptions,
    "gae": GaeOptions,
}
