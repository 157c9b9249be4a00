"""Options of estimators, distributions and rollout baselines."""

from typing import Annotated, Any

from pydantic import Field

from gradmill_protocol.wire.fields import Model, Numeric
from gradmill_protocol.wire.schemas import WirePadded, named_schema
from gradmill_protocol.wire.tensors import LARGEST_VALUE
from gradmill_protocol.work.layout import DISTRIBUTIONS

SMALLEST_TAU = 1e-6
LARGEST_TAU = 1e6
# Parts are computed one after another, and their number is not in a request's price.
MOST_PARTS = 64
_Size = Annotated[int, Field(ge=1, le=2**31), Numeric]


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


class ItemsOptions(Model):
    k: _Size = Field(description="Places of a ranking, or items of a subset.")


class BinomialOptions(Model):
    total_count: Annotated[int, Field(ge=1, le=2**30), Numeric] = Field(description="Trials.")


class NegativeBinomialOptions(Model):
    total_count: Annotated[float, Field(ge=1e-6, le=2**30), Numeric] = Field(
        description="Failures at which counting stops."
    )


class GrpoOptions(Model):
    epsilon: Annotated[float, Field(ge=0, le=LARGEST_VALUE), Numeric] = Field(
        default=0.0, description="Added to the standard deviation."
    )


_Decay = Annotated[float, Field(ge=0, le=1, description="0.95 for gae, and 1 for vtrace."), Numeric]


class GaeOptions(Model):
    values: WirePadded = Field(
        description="The critic's value at each step. Without `last_values` or `next_values`, "
        "each row ends with one more: the bootstrap."
    )
    last_values: WirePadded = Field(
        default=None, description="The value after each row's last step, or one number for all."
    )
    next_values: WirePadded = Field(
        default=None, description="The value of what each step led to, before any reset."
    )
    decay: _Decay = Field(default=0.95, alias="lambda")


class VtraceOptions(GaeOptions):
    decay: _Decay = Field(default=1.0, alias="lambda")


class BestOfKOptions(Model):
    k: _Size = Field(
        description="The tries whose best return counts. A group needs more episodes than this."
    )


class CategoricalPart(Model):
    sizes: Annotated[list[_Size], Field(min_length=1, fail_fast=True)] = Field(
        description="Each variable's number of categories."
    )


class Part(Model):
    count: _Size = Field(default=1, description="Variables.")


class BinomialPart(Part, BinomialOptions):
    pass


class NegativeBinomialPart(Part, NegativeBinomialOptions):
    pass


class ItemsPart(ItemsOptions):
    count: _Size = Field(description="Items to choose from.")


PART_OPTIONS: dict[str, type[Model]] = {name: Part for name in DISTRIBUTIONS if name != "mixed"} | {
    "categorical": CategoricalPart,
    "ranking": ItemsPart,
    "subset": ItemsPart,
    "binomial": BinomialPart,
    "negative_binomial": NegativeBinomialPart,
}


class MixedOptions(Model):
    parts: Annotated[
        list[Annotated[Any, named_schema(PART_OPTIONS, "Part")]],
        Field(min_length=1, max_length=MOST_PARTS),
    ] = Field(description="Their logits lie end to end, and so do their values in a sample.")


DISTRIBUTION_OPTIONS: dict[str, type[Model]] = dict.fromkeys(DISTRIBUTIONS, NoOptions) | {
    "ranking": ItemsOptions,
    "subset": ItemsOptions,
    "binomial": BinomialOptions,
    "negative_binomial": NegativeBinomialOptions,
    "mixed": MixedOptions,
}
BASELINE_OPTIONS: dict[str, type[Model]] = {
    "none": NoOptions,
    "rloo": NoOptions,
    "grpo": GrpoOptions,
    "dr_grpo": NoOptions,
    "best_of_k": BestOfKOptions,
    "gae": GaeOptions,
    "vtrace": VtraceOptions,
}
