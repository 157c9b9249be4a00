"""Logits, with the fields that say how to read them: `distribution`, `sizes` and the mask."""

import math
from collections.abc import Callable
from operator import attrgetter

import numpy as np

from gradmill_protocol.catalog import options
from gradmill_protocol.requests import PolicyFields
from gradmill_protocol.wire.errors import InvalidRequest, LimitExceeded
from gradmill_protocol.wire.fields import parse_named
from gradmill_protocol.wire.limits import Limits
from gradmill_protocol.wire.tensors import Array, place, read_tensor, refuse_any, require_shape
from gradmill_protocol.work.layout import FAMILIES, NEGLIGIBLE_GAP, Family, Layout, Policy

# Leaves room to subtract one tempered logit from another.
_LARGEST_LOGIT = 1e300
# About ten float64 tables of this size are held at once, and cannot be cut into chunks.
_LARGEST_SUBSET_TABLE = 2**24
FORBID_HINT = "JSON has no -Infinity: to forbid a category, use `action_mask`."
SIZES_HINT = "For variables of different sizes, join their logits and set `sizes`."
_MASKABLE = "categorical, ranking and subset"

# Counts travel as int32, and their tails must stay far below its end.
_LOG_LARGEST_MEAN_COUNT = math.log(1e7)
# In a mixed problem they travel as floats, and float32 holds whole numbers only up to 2^24.
_LOG_LARGEST_MEAN_IN_FLOAT32 = math.log(1e5)
# By the bytes of a float. Squared samples and scores must stay inside its range.
_LARGEST_LOG_SCALE = {4: 20.0, 8: 100.0}
# Below these, gamma samples underflow often enough to matter; above, they round to their mean.
_LOG_CONCENTRATIONS = {4: (-2.0, 18.0), 8: (-4.0, 30.0)}
# Further apart than these, the difference of two digammas in a beta's score loses its digits.
_LOG_BETA_CONCENTRATIONS = (-4.0, 18.0)
# A normal's standard deviation must span this many floats near its mean.
_LEAST_SPACINGS = 100


def read_policy(
    request: PolicyFields,
    logits: Array,
    leading_axes: int,
    name_problem: Callable[[int], str],
    limits: Limits,
    live: Array | None = None,
    field: str = "logits",
) -> Policy:
    """The first `leading_axes` of `logits` count problems; those not `live` are padding."""
    layout = _read_layout(request, logits.shape[leading_axes:], leading_axes)
    problems = math.prod(logits.shape[:leading_axes])
    _check_size(layout, problems, limits)
    if live is not None:
        live = live.reshape(live.shape + (1,) * len(layout.shape))
    if request.action_mask is not None:
        allowed = _read_mask(request.action_mask, layout, logits.shape, live, limits)
        logits = np.where(allowed, logits, logits.dtype.type(-np.inf))
    if live is not None:
        logits = np.where(live, logits, logits.dtype.type(0))
    if has_forbidden := _check_values(logits, layout, request.temperature, field):
        logits = _with_finite_bits(logits, layout, request.temperature)
    engine_logits = layout.to_engine(logits.reshape(problems, *layout.shape), -np.inf)
    policy = Policy(layout, engine_logits, request.temperature)
    if has_forbidden:
        _check_something_is_allowed(policy, name_problem)
    return policy


def _read_layout(request: PolicyFields, shape: tuple[int, ...], leading_axes: int) -> Layout:
    """`shape` is that of one problem's logits."""
    name, given = parse_named(request.distribution, options.DISTRIBUTION_OPTIONS, "distribution")
    family, sizes = FAMILIES[name], tuple(request.sizes) if request.sizes else None

    def wrong_shape(reason: str) -> InvalidRequest:
        hint = " Its leading axes count problems (`batched`) or steps." if leading_axes else ""
        if not leading_axes and len(shape) > 1 and (family.coupled or name == "mixed"):
            hint = " For several problems, set `batched`."
        return InvalidRequest(f"One problem's logits have shape {list(shape)}, but {reason}.{hint}")

    if sizes is not None and not family.has_category_axis:
        hint = "Put it in its part." if isinstance(given, options.MixedOptions) else "Leave it out."
        raise InvalidRequest(f"sizes is for categorical variables, not {name}. {hint}")
    if isinstance(given, options.MixedOptions):
        members = tuple(_read_part(part, index) for index, part in enumerate(given.parts))
        layout = Layout(name, shape, members=members)
        if shape != (total := layout.parts[-1].sent.stop,):
            widths = [f"{math.prod(part.shape)} for {part.distribution}" for part in members[:8]]
            shown = ", ".join(widths + ["..."] * (len(members) > 8))
            raise wrong_shape(f"its parts take [{total}]: {shown}")
        return layout
    if family.has_category_axis and not shape:
        raise wrong_shape("logits needs an axis of categories")
    if family.coupled and len(shape) != 1:
        raise wrong_shape(f"a {name} takes one logit for each item")
    if family.is_real and shape[-1:] != (2,):
        raise wrong_shape(f"a {name} variable takes a last axis of 2")
    layout = Layout(name, shape, sizes, **dict(given))
    if layout.k is not None and layout.k > shape[0]:
        raise InvalidRequest(f"distribution.k is {layout.k}, but logits has only {shape[0]} items.")
    if sizes is not None and sum(sizes) != shape[-1]:
        raise InvalidRequest(
            f"sizes sums to {sum(sizes):,}, but the last axis of logits has length {shape[-1]:,}."
        )
    return layout


def _read_part(value: object, index: int) -> Layout:
    field = f"distribution.parts[{index}]"
    name, parsed = parse_named(value, options.PART_OPTIONS, field)
    if isinstance(parsed, options.CategoricalPart):
        return Layout(name, (sum(parsed.sizes),), tuple(parsed.sizes))
    given = dict(parsed)
    count = given.pop("count")
    if given.get("k", 0) > count:
        raise InvalidRequest(f"{field}.k is {given['k']}, but its `count` is only {count} items.")
    return Layout(name, (count, 2) if FAMILIES[name].is_real else (count,), **given)


def _check_size(layout: Layout, problems: int, limits: Limits) -> None:
    what = "Logits with `sizes` padded to the largest"
    limits.check("max_elements", problems * layout.parameters, what, "Split the batch.")
    if layout.working_size == layout.parameters:
        return
    what = "A subset's items x k (or x the items left out, if fewer)"
    if layout.working_size > _LARGEST_SUBSET_TABLE:
        raise LimitExceeded(
            f"{what}: {layout.working_size:,} is over the limit of {_LARGEST_SUBSET_TABLE:,}. "
            "Offer fewer items, or use Bernoulli variables."
        )
    limits.check("max_work", problems * layout.working_size, what, "Split the batch.")


def _for_each_logit(layout: Layout, holds: Callable[[Family], bool]) -> Array:
    """Whether each logit's family has a property, in a shape that broadcasts over the logits."""
    if not layout.members:
        return np.array(holds(layout.family))
    widths = [part.sent.stop - part.sent.start for part in layout.parts]
    return np.repeat([holds(member.family) for member in layout.members], widths)


def _read_mask(
    value: object, layout: Layout, shape: tuple[int, ...], live: Array | None, limits: Limits
) -> Array:
    if not (layout.members or layout.family.maskable):
        raise InvalidRequest(
            f"action_mask is for {_MASKABLE} variables, not {layout.distribution}."
        )
    padded, hint = live is not None, "Send a boolean."
    mask = read_tensor(value, "action_mask", limits, booleans=True, nulls=padded, null_hint=hint)
    require_shape(mask, shape, "action_mask", "the shape of `logits`")
    if mask.dtype == np.bool_ and not layout.members:
        return mask
    if live is not None:
        mask = np.where(live, mask, 1)
    allowed: Array = mask == 1
    hint = ". Send true or 1 to allow a category, and false or 0 to forbid it."
    refuse_any(~allowed & (mask != 0), mask, "action_mask", hint)
    if (faults := ~(allowed | _for_each_logit(layout, attrgetter("maskable")))).any():
        raise InvalidRequest(
            f"{place('action_mask', shape, int(faults.argmax()))} is false, but only {_MASKABLE} "
            "parts can be masked. Send true for the logits of the other parts."
        )
    return allowed


def _check_values(logits: Array, layout: Layout, temperature: float, field: str) -> bool:
    """Refuse what is not a logit, and say whether any is infinite."""
    lowest, highest = float(logits.min()), float(logits.max())
    if max(highest, -lowest) / temperature <= _LARGEST_LOGIT:
        return False
    maskable = _for_each_logit(layout, attrgetter("maskable"))
    if maskable.all() and highest / temperature <= _LARGEST_LOGIT:
        return lowest == -math.inf
    coins = _for_each_logit(layout, attrgetter("is_coin"))
    forbidden = maskable & (logits == -np.inf) | coins & np.isinf(logits)
    hint = f" {FORBID_HINT}" if maskable.any() else ""
    refuse_any(~(np.isfinite(logits) | forbidden), logits, field, f". Send a finite number.{hint}")
    # A huge negative logit is a common mask, and only loses to the others of its variable.
    largest = float(np.where(maskable, logits, np.abs(logits)).max(where=~forbidden, initial=0))
    if largest / temperature > _LARGEST_LOGIT:
        raise InvalidRequest(
            f"{field} / temperature passes {_LARGEST_LOGIT:g}. Raise `temperature`, or scale them."
        )
    return bool(forbidden.any())


def _with_finite_bits(logits: Array, layout: Layout, temperature: float) -> Array:
    """An infinite Bernoulli logit becomes a finite one that is just as certain in float64."""
    bits = _for_each_logit(layout, attrgetter("is_coin"))
    if not bits.any():
        return logits
    far = min(max(2 * NEGLIGIBLE_GAP * temperature, 1.0), float(np.finfo(logits.dtype).max))
    return np.where(bits & np.isinf(logits), np.copysign(logits.dtype.type(far), logits), logits)


def _check_something_is_allowed(policy: Policy, name_problem: Callable[[int], str]) -> None:
    for part in policy.layout.parts:
        layout, logits = part.layout, policy.part(part).logits
        if layout.k is not None:
            items = np.count_nonzero(logits > -np.inf, axis=-1)
            if (short := items < layout.k).any():
                raise InvalidRequest(
                    f"In {name_problem(int(short.argmax()))}, `action_mask` or -Infinity leaves "
                    f"{items[short][0]} items for a {layout.distribution} of {layout.k}. "
                    "Allow more, or lower `k`."
                )
        elif layout.family.maskable and (empty := logits.max(-1) == -np.inf).any():
            problem, variable = divmod(int(empty.argmax()), empty.shape[1])
            raise InvalidRequest(
                f"In {name_problem(problem)}, every category of variable "
                f"{part.variables.start + variable} is forbidden by `action_mask` or -Infinity. "
                "Allow at least one."
            )


def check_samples_fit(policy: Policy, shape: tuple[int, ...]) -> None:
    """Refuse count and real variables whose samples a caller could not be sent faithfully.
    `shape` is that of the logits as they were sent."""
    dtype, width = policy.logits.dtype, math.prod(policy.layout.shape)
    narrow = dtype == np.float32 and not policy.layout.family.sent_as_integers
    for part in policy.layout.parts:
        layout, family = part.layout, part.layout.family
        if narrow and family.is_count and 2**24 < layout.largest_count < math.inf:
            raise InvalidRequest(
                f"A total_count of {layout.largest_count:,.0f} is too large for samples in "
                "float32. Send the logits as float64."
            )
        if not (family.is_real or (family.is_count and layout.largest_count == math.inf)):
            continue
        tempered = policy.part(part).logits.astype(np.float64) / policy.temperature
        low, high = (
            _real_bounds(layout, tempered, dtype)
            if family.is_real
            else _count_bounds(layout, narrow)
        )
        if (faults := (tempered < low) | (tempered > high)).any():
            least, most = (np.broadcast_to(end, faults.shape)[faults][0] for end in (low, high))
            problem, entry = divmod(int(faults.argmax()), layout.parameters)
            where = place("logits", shape, problem * width + part.sent.start + entry)
            raise InvalidRequest(
                f"{where} / temperature is {tempered[faults][0]:g}, but here "
                f"{layout.distribution} samples can be represented only from {least:.4g} to "
                f"{most:.4g}. Clamp it{', or send the logits as float64' if narrow else ''}."
            )


def _count_bounds(layout: Layout, in_float32: bool) -> tuple[Array, Array]:
    largest = _LOG_LARGEST_MEAN_IN_FLOAT32 if in_float32 else _LOG_LARGEST_MEAN_COUNT
    # A geometric variable's mean falls as its logit rises.
    if layout.distribution == "geometric":
        return np.array(-largest), np.array(math.inf)
    return np.array(-math.inf), np.array(largest - math.log(max(layout.total_count or 1.0, 1.0)))


def _real_bounds(
    layout: Layout, tempered: Array, dtype: np.dtype[np.floating]
) -> tuple[Array, Array]:
    scale = _LARGEST_LOG_SCALE[dtype.itemsize]
    if layout.family.squash == "sigmoid":
        return np.array(_LOG_BETA_CONCENTRATIONS[0]), np.array(_LOG_BETA_CONCENTRATIONS[1])
    if layout.family.positive:
        least, most = _LOG_CONCENTRATIONS[dtype.itemsize]
        return np.array([least, -scale]), np.array([most, scale])
    high = np.array([math.exp(scale), scale])
    low = np.broadcast_to(-high, tempered.shape).copy()
    narrowest = np.abs(tempered[..., 0]) * (_LEAST_SPACINGS * float(np.finfo(dtype).eps))
    low[..., 1] = np.log(np.maximum(narrowest, math.exp(-scale)))
    return low, high
