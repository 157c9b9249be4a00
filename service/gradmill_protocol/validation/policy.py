"""Logits, with the fields that say how to read them."""

import math
from collections.abc import Callable

import numpy as np

from gradmill_protocol.catalog.options import DISTRIBUTION_OPTIONS
from gradmill_protocol.requests.common import PolicyFields
from gradmill_protocol.wire.errors import InvalidRequest
from gradmill_protocol.wire.fields import parse_named
from gradmill_protocol.wire.limits import Limits
from gradmill_protocol.wire.tensors import (
    Array,
    as_floats,
    describe,
    first_place,
    read_tensor,
    require_shape,
)
from gradmill_protocol.work.layout import REALS, Layout, Policy

_MASKABLE = ("categorical", "ranking")
# Leaves room to subtract one tempered logit from another.
_LARGEST_LOGIT = 1e300
_SIZES_HINT = "For variables of different sizes, join their logits and set `sizes`."


def read_logits(
    value: object, limits: Limits, *, nulls: bool = False, ragged_hint: str = _SIZES_HINT
) -> Array:
    return as_floats(
        read_tensor(
            value,
            "logits",
            limits,
            nulls=nulls,
            ragged_hint=ragged_hint,
            null_hint="JSON has no -Infinity: to forbid a category, use `action_mask`.",
        )
    )


def read_policy(
    request: PolicyFields,
    logits: Array,
    leading_axes: int,
    name_problem: Callable[[int], str],
    limits: Limits,
    live: Array | None = None,
) -> Policy:
    """The first `leading_axes` of `logits` count problems; those not `live` are padding."""
    layout = _read_layout(request, logits.shape[leading_axes:], leading_axes)
    problems = math.prod(logits.shape[:leading_axes])
    limits.check(
        "max_elements",
        problems * layout.parameters,
        "Logits with `sizes` padded to the largest",
        "Split the batch.",
    )
    if live is not None:
        live = live.reshape(live.shape + (1,) * len(layout.shape))
    if request.action_mask is not None:
        allowed = _read_mask(request.action_mask, layout, logits.shape, live, limits)
        logits = np.where(allowed, logits, logits.dtype.type(-np.inf))
    if live is not None:
        logits = np.where(live, logits, logits.dtype.type(0))
    has_forbidden = _check_values(logits, layout, request.temperature)
    engine_logits = layout.to_engine(logits.reshape(problems, *layout.shape), -np.inf)
    policy = Policy(layout, engine_logits, request.temperature)
    if has_forbidden:
        _check_something_is_allowed(policy, name_problem)
    return policy


def _read_layout(request: PolicyFields, shape: tuple[int, ...], leading_axes: int) -> Layout:
    name, options = parse_named(request.distribution, DISTRIBUTION_OPTIONS, "distribution")
    sizes = tuple(request.sizes) if request.sizes else None
    layout = Layout(name, shape, sizes, **dict(options))
    hint = " Its leading axes count problems (`batched`) or steps." if leading_axes else ""
    found = f"One problem's logits have shape {list(shape)}"
    if name == "categorical" and not shape:
        raise InvalidRequest(f"logits needs an axis of categories. {found}.{hint}")
    if name == "ranking" and len(shape) != 1:
        raise InvalidRequest(f"{found}, but a ranking takes one logit for each item.{hint}")
    if name in REALS and shape[-1:] != (2,):
        raise InvalidRequest(f"{found}, but a {name} variable takes a last axis of 2.{hint}")
    if layout.k is not None and layout.k > shape[0]:
        raise InvalidRequest(f"distribution.k is {layout.k}, but logits has only {shape[0]} items.")
    if sizes is not None and name != "categorical":
        raise InvalidRequest(f"sizes is for categorical variables, not {name}. Leave it out.")
    if sizes is not None and sum(sizes) != shape[-1]:
        raise InvalidRequest(
            f"sizes sums to {sum(sizes):,}, but the last axis of logits has length {shape[-1]:,}."
        )
    return layout


def _read_mask(
    value: object, layout: Layout, shape: tuple[int, ...], live: Array | None, limits: Limits
) -> Array:
    if layout.distribution not in _MASKABLE:
        raise InvalidRequest(
            f"action_mask is for categorical and ranking variables, not {layout.distribution}."
        )
    mask = read_tensor(
        value,
        "action_mask",
        limits,
        booleans=True,
        nulls=live is not None,
        null_hint="Send a boolean.",
    )
    require_shape(mask, shape, "action_mask", "the shape of `logits`")
    if mask.dtype == np.bool_:
        return mask
    if live is not None:
        mask = np.where(live, mask, 1)
    allowed: Array = mask == 1
    if (faults := ~allowed & (mask != 0)).any():
        raise InvalidRequest(
            f"{first_place('action_mask', faults)} is {describe(mask[faults][0])}. "
            "Send true or 1 to allow a category, and false or 0 to forbid it."
        )
    return allowed


def _check_values(logits: Array, layout: Layout, temperature: float) -> bool:
    """Refuse what is not a logit, and say whether any category is forbidden."""
    lowest, highest = float(logits.min()), float(logits.max())
    maskable = layout.distribution in _MASKABLE
    if not (highest < math.inf and (maskable or lowest > -math.inf)):
        faults = ~(logits < np.inf) if maskable else ~np.isfinite(logits)
        hint = " To forbid a category, use -Infinity or `action_mask`." if maskable else ""
        raise InvalidRequest(
            f"{first_place('logits', faults)} is {describe(logits[faults][0])}. "
            f"Send a finite number.{hint}"
        )
    # A huge negative logit is a common mask, and only loses to the others of its variable.
    largest = highest if maskable else max(highest, -lowest)
    if largest / temperature > _LARGEST_LOGIT:
        raise InvalidRequest(
            f"logits / temperature passes {_LARGEST_LOGIT:g}. Raise `temperature`, or scale them."
        )
    return lowest == -math.inf


def _check_something_is_allowed(policy: Policy, name_problem: Callable[[int], str]) -> None:
    empty = policy.allowed_counts() <= 0
    if not empty.any():
        return
    problem, variable = divmod(int(empty.argmax()), empty.shape[1])
    if policy.layout.k is not None:
        raise InvalidRequest(
            f"In {name_problem(problem)}, `action_mask` or -Infinity leaves {variable} items "
            f"for a ranking of {policy.layout.k}. Allow more, or lower `k`."
        )
    raise InvalidRequest(
        f"In {name_problem(problem)}, every category of variable {variable} is forbidden by "
        "`action_mask` or -Infinity. Allow at least one."
    )
