"""Tensors with an entry for each step, for rollouts and PPO.

Each action must be one that its logits could have produced. A step that is cut out may hold
anything.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeAlias

import numpy as np

from gradmill_protocol.requests import PpoRequest, RolloutsRequest
from gradmill_protocol.validation.policy import read_policy
from gradmill_protocol.wire import tensors
from gradmill_protocol.wire.errors import InvalidRequest
from gradmill_protocol.wire.limits import Limits
from gradmill_protocol.wire.tensors import Array, refuse_any
from gradmill_protocol.work.layout import NEGLIGIBLE_GAP, Layout, Policy
from gradmill_protocol.work.rollouts import Played

_FLAGS = frozenset({"mask", "terminated", "truncated", "episode_starts", "last_dones"})
# float32 log-probabilities of certain actions come out a little above 0.
_LOG_PROB_ROUNDING = 1e-4

_Refuse: TypeAlias = Callable[[Array, str], None]
"""Takes faults of [steps, variables] and what is wrong with them. It passes over padding."""

_MASKED = "is masked, by `action_mask` or by a logit that gives it no probability"
# tanh rounds to ±1 in float32 from about 9 on. Such an action is read as the float32 next to it.
_BELOW_ONE = 1 - 2.0**-24
# Clipping shows as at least this many equal actions, and this many times as many as of any other.
_LEAST_CLIPPED, _CLIPPED_EXCESS = 8, 5


def read_steps(
    model: object, names: Iterable[str], limits: Limits, ragged_hint: str, prefix: str = ""
) -> dict[str, Array]:
    """Those of a model's fields that were sent, with null as NaN. All but flags become floats."""
    arrays = {}
    for name in names:
        if (value := getattr(model, name)) is not None:
            booleans = name in _FLAGS or name == "rewards"
            array = tensors.read_tensor(
                value, prefix + name, limits, booleans=booleans, nulls=True, ragged_hint=ragged_hint
            )
            arrays[name] = array if name in _FLAGS else tensors.as_floats(array)
    return arrays


def finite(array: Array, live: Array | None, field: str) -> Array:
    """Finite at every step. One that is not `live` keeps any ordinary number that it holds."""
    if tensors.is_finite(array):
        return array
    return tensors.require_finite(cleared(array, live), field)


def as_flags(array: Array, live: Array | None, field: str) -> Array:
    """Booleans, from those or from 0 and 1."""
    if array.dtype == np.bool_:
        return array
    flags: Array = array == 1
    faults, hint = (array != 0) != flags, ". Send true or false, or 1 or 0."
    refuse_any(faults if live is None else faults & live, array, field, hint)
    return flags


def check_log_probs(log_probs: Array, live: Array | None, layout: Layout, field: str) -> Array:
    """Return them with 0 at the steps that are not live."""
    log_probs = tensors.require_finite(cleared(log_probs, live), field)
    if layout.discrete:
        hint = ", which is above 0. Send logarithms of probabilities."
        refuse_any(log_probs > _LOG_PROB_ROUNDING, log_probs, field, hint)
    return log_probs


def cleared(array: Array, live: Array | None) -> Array:
    """With 0 at the steps that are not live."""
    if live is None:
        return array
    live = live.reshape(live.shape + (1,) * (array.ndim - live.ndim))
    return np.where(live, array, array.dtype.type(0))


def fits(array: Array, shape: tuple[int, ...]) -> bool:
    """Libraries differ in whether one number for each step has a last axis of 1."""
    return array.shape in (shape, (*shape, 1)) or (*array.shape, 1) == shape


def shaped(array: Array, shape: tuple[int, ...], field: str, reason: str) -> Array:
    if fits(array, shape):
        return array.reshape(shape)
    return tensors.require_shape(array, shape, field, reason)


def read_played(
    request: RolloutsRequest | PpoRequest,
    logits: Array,
    shape: tuple[int, ...],
    live: Array | None,
    name_step: Callable[[int], str],
    limits: Limits,
) -> Played:
    """`logits` begins with the axes `shape`, which `live` has too."""
    policy = read_policy(request, logits, len(shape), name_step, limits, live)
    layout, reason = policy.layout, "one sample for each step"
    if layout.family.is_subset:
        reason += ", with 1 for each item that was chosen and 0 for the others"
    bits, hint = layout.family.is_bit, "Send one sample for each step of `logits`, padding too."
    sent = tensors.read_tensor(
        request.actions, "actions", limits, booleans=bits, nulls=True, ragged_hint=hint
    )
    sent = shaped(tensors.as_floats(sent), (*shape, *layout.sample_shape), "actions", reason)
    actions = tensors.require_finite(cleared(sent, live), "actions").reshape(policy.problems, -1)
    played = np.array(True) if live is None else live.reshape(-1, 1)

    def refuse(first_variable: int, faults: Array, reason: str) -> None:
        if (faults := faults & played).any():
            step, variable = np.argwhere(faults)[0] + (0, first_variable)
            which = f" of variable {variable}" if layout.variables > 1 else ""
            action = tensors.describe(actions[step, variable])
            raise InvalidRequest(
                f"actions: in {name_step(step)}, the action {action}{which} {reason}."
            )

    samples = []
    for part in layout.parts:
        own, refusing = actions[:, part.variables], partial(refuse, part.variables.start)
        if part.layout.family.is_real:
            samples.append(_as_draws(own, part.layout, played, refusing))
        else:
            samples.append(_as_choices(own, policy.part(part), played, refusing, name_step))
    joined = np.concatenate(samples, axis=1, dtype=np.float64) if layout.members else samples[0]
    return Played(policy, joined, shape)


def _as_draws(actions: Array, layout: Layout, played: Array, refuse: _Refuse) -> Array:
    """Of real variables, before any squashing."""
    if layout.family.squash == "tanh":
        values = actions.astype(np.float64)
        refuse(np.abs(values) > 1, "is out of range: rescale it to lie from -1 to 1")
        return np.asarray(np.arctanh(np.where(np.abs(values) == 1, values * _BELOW_ONE, values)))
    if layout.family.squash == "sigmoid":
        outside = (actions <= 0) | (actions >= 1)
        refuse(outside, "is out of range: rescale or clamp it to lie between 0 and 1")
        values = np.where(outside, np.float64(0.5), actions)
        return np.asarray(np.log(values / (1 - values)))
    if layout.family.positive:
        refuse(actions <= 0, f"is out of range: {layout.distribution} samples are positive")
        return np.where(played, actions, 1.0)
    _refuse_clipped(actions, played, refuse)
    return actions


def _refuse_clipped(actions: Array, played: Array, refuse: _Refuse) -> None:
    """Clipping piles normal draws up at an end of their range, which biases their score. Rounding
    and repeated steps make equal actions too, but those lie all over the range."""
    draws = np.ascontiguousarray(actions.T.compress(played[:, 0], 1) if played.ndim else actions.T)
    if draws.shape[1] < 2 * _LEAST_CLIPPED:
        return
    low, high = draws.min(1, keepdims=True), draws.max(1, keepdims=True)
    variable = np.count_nonzero((draws == low) ^ (draws == high), 1).argmax()
    values, counts = np.unique(draws[variable], return_counts=True)
    end, inside = 0 if counts[0] > counts[-1] else -1, counts[1:-1]
    piled = counts[end] >= max(_LEAST_CLIPPED, _CLIPPED_EXCESS * inside.max(initial=0))
    if piled and len(inside) >= _LEAST_CLIPPED:
        faults = (actions == values[end]) & (np.arange(len(draws)) == variable)
        reason = f"was clipped: {counts[end]} steps have that very value, and none lies beyond it"
        refuse(faults, f"{reason}. Send each draw as it was before clipping")


def _as_choices(
    actions: Array, policy: Policy, played: Array, refuse: _Refuse, name_step: Callable[[int], str]
) -> Array:
    """Of discrete variables."""
    layout, family, logits = policy.layout, policy.layout.family, policy.logits
    refuse(actions % 1 != 0, "is not a whole number")
    if family.is_count:
        ends = np.array(min(layout.largest_count + 1, 2**31))
    elif layout.sizes is not None:
        ends = np.resize(layout.sizes, layout.variables)
    else:
        ends = np.array(layout.categories)
    top = f"0 to {ends - 1:.0f}" if ends.ndim == 0 else "0 to its size less 1"
    refuse((actions < 0) | (actions >= ends), f"is out of range: send {top}")
    values = actions.astype(np.int64)
    if family.is_subset and (wrong := (values.sum(1, keepdims=True) != layout.k) & played).any():
        step = int(wrong.argmax())
        raise InvalidRequest(
            f"actions: in {name_step(step)}, the subset has {values[step].sum()} ones, but "
            f"`k` is {layout.k}. Send 1 for each item that was chosen, and 0 for the others."
        )
    if family.is_bit:
        refuse(np.where(values == 1, ~policy.possible(), policy.certain()), _MASKED)
    elif family.coupled:
        values = np.where(played, values, np.arange(values.shape[1]))
        order = values.argsort(axis=1, kind="stable")
        ranked, repeated = np.take_along_axis(values, order, 1), np.zeros(values.shape, bool)
        np.put_along_axis(repeated, order[:, 1:], ranked[:, 1:] == ranked[:, :-1], 1)
        refuse(repeated, "appears twice in the ranking")
        refuse(np.take_along_axis(logits, values, -1) == -np.inf, _MASKED)
    elif family.is_index:
        chosen = np.take_along_axis(logits, values[..., None], -1)[..., 0]
        gaps = np.subtract(chosen, logits.max(-1), dtype=float)
        refuse(gaps <= -NEGLIGIBLE_GAP * policy.temperature, _MASKED)
    return values
