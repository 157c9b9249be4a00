"""Requests to /v1/rollouts. Padding may hold anything, so it is cleared before it is checked."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from gradmill_protocol.catalog.options import BASELINE_OPTIONS, GaeOptions
from gradmill_protocol.requests.common import DEFAULT_DEADLINE_S
from gradmill_protocol.requests.rollouts import RolloutsRequest
from gradmill_protocol.validation.actions import check_actions
from gradmill_protocol.validation.estimate import read_deadline
from gradmill_protocol.validation.labels import read_labels
from gradmill_protocol.validation.policy import read_logits, read_policy
from gradmill_protocol.wire.answers import with_first_index
from gradmill_protocol.wire.errors import InvalidRequest, quoted
from gradmill_protocol.wire.fields import parse, parse_named
from gradmill_protocol.wire.limits import Limits
from gradmill_protocol.wire.tensors import (
    Array,
    as_floats,
    describe,
    read_finite,
    read_tensor,
    require_finite,
    require_shape,
)
from gradmill_protocol.work.rollouts import Rollouts, Steps

_RAGGED_HINT = "Pad every episode to the same number of steps, and send `lengths`."
# float32 log-probabilities of certain actions come out a little above 0.
_LOG_PROB_ROUNDING = 1e-4


def read_rollouts(document: object, limits: Limits) -> Rollouts:
    request = parse(RolloutsRequest, document)
    baseline, options = parse_named(request.baseline, BASELINE_OPTIONS, "baseline")
    rewards = _read_padded(request.rewards, "rewards", limits)
    if rewards.ndim not in (1, 2):
        raise InvalidRequest(
            f"rewards has shape {list(rewards.shape)}. Send [episodes] or [episodes, steps]."
        )
    limits.check("max_problems", len(rewards), "Episodes", "Split the request by group.")
    lengths = _read_lengths(request.lengths, len(rewards), limits)
    live = None
    if lengths is not None and rewards.ndim == 2:
        live = _live_steps(lengths, rewards.shape[1], "rewards")
    gae = options if isinstance(options, GaeOptions) else None
    return Rollouts(
        rewards=_finite_where(rewards, live, "rewards"),
        lengths=lengths,
        groups=_read_groups(request.groups, baseline, len(rewards), limits),
        gamma=request.gamma,
        baseline=baseline,
        values=_read_values(gae.values, rewards, lengths, limits) if gae else None,
        gae_lambda=gae.decay if gae else 1.0,
        steps=_read_steps(request, rewards, lengths, limits),
        deadline_s=read_deadline(request, DEFAULT_DEADLINE_S, limits),
    )


@contextmanager
def _naming_episodes(*fields: str) -> Iterator[None]:
    try:
        yield
    except InvalidRequest as error:
        for field in fields:
            error = with_first_index(error, field, "episode")
        raise error from None


def _read_padded(value: object, field: str, limits: Limits) -> Array:
    with _naming_episodes(field):
        return as_floats(read_tensor(value, field, limits, nulls=True, ragged_hint=_RAGGED_HINT))


def _finite_where(array: Array, live: Array | None, field: str) -> Array:
    if live is not None:
        live = live.reshape(live.shape + (1,) * (array.ndim - live.ndim))
        array = np.where(live, array, array.dtype.type(0))
    with _naming_episodes(field):
        return require_finite(array, field)


def _read_lengths(value: object, episodes: int, limits: Limits) -> Array | None:
    if value is None:
        return None
    with _naming_episodes("lengths"):
        lengths = read_finite(value, "lengths", limits)
    require_shape(lengths, (episodes,), "lengths", "one for each episode")
    if (faults := (lengths < 1) | (lengths > 2**31) | (lengths % 1 != 0)).any():
        episode = faults.argmax()
        raise InvalidRequest(
            f"lengths[{episode}] is {describe(lengths[episode])}, but episode {episode} needs a "
            "whole number of steps, at least 1."
        )
    return lengths.astype(np.int64)


def _live_steps(lengths: Array, steps: int, field: str) -> Array:
    if (faults := lengths > steps).any():
        episode = faults.argmax()
        raise InvalidRequest(
            f"lengths[{episode}] gives episode {episode} {lengths[episode]} steps, but axis 1 "
            f"of {field} has only {steps}."
        )
    return np.arange(steps) < lengths[:, None]


def _read_groups(value: object, baseline: str, episodes: int, limits: Limits) -> Array:
    if value is None and baseline == "grpo":
        raise InvalidRequest("The grpo baseline needs `groups`: one label for each episode.")
    numbers: dict[str, int] = {}
    groups = np.zeros(episodes, np.int64)
    if value is not None:
        labels = read_labels(value, "groups", episodes, "episode", limits)
        groups[:] = [numbers.setdefault(label, len(numbers)) for label in labels]
    if baseline in ("rloo", "grpo") and (alone := np.bincount(groups) == 1).any():
        name = f"Group {quoted(list(numbers)[alone.argmax()])}" if numbers else "The only group"
        raise InvalidRequest(
            f"{name} has one episode, but the {baseline} baseline compares episodes within a "
            'group. Send at least two, or use "baseline": "none".'
        )
    return groups


def _read_values(value: object, rewards: Array, lengths: Array | None, limits: Limits) -> Array:
    if rewards.ndim == 1 and lengths is not None:
        raise InvalidRequest("The gae baseline needs a reward for each step: [episodes, steps].")
    field, steps = "baseline.values", rewards.size // len(rewards)
    values = _read_padded(value, field, limits)
    require_shape(values, (len(rewards), steps + 1), field, "each step, then the bootstrap")
    live = None if lengths is None else np.arange(steps + 1) <= lengths[:, None]
    return _finite_where(values, live, field)


def _read_steps(
    request: RolloutsRequest, rewards: Array, lengths: Array | None, limits: Limits
) -> Steps | None:
    if request.logits is None or request.actions is None:
        needs_both = {"logits", "actions", "behavior_log_probs", "action_mask"}
        if given := needs_both & request.model_fields_set:
            raise InvalidRequest(f"With `{min(given)}`, send both `logits` and `actions`.")
        return None
    timed = rewards.ndim == 2 or lengths is not None
    with _naming_episodes("logits"):
        logits = read_logits(request.logits, limits, nulls=True, ragged_hint=_RAGGED_HINT)
    leading = logits.shape[: 1 + timed]
    if len(leading) <= timed or leading[: rewards.ndim] != rewards.shape:
        axes = "episodes and steps" if timed else "episodes"
        raise InvalidRequest(
            f"logits has shape {list(logits.shape)}, but must begin with the {axes} of rewards, "
            f"whose shape is {list(rewards.shape)}."
        )
    steps = leading[1] if timed else 1
    live = None if lengths is None else _live_steps(lengths, steps, "logits")

    def name_step(index: int) -> str:
        return f"episode {index // steps}" + (f", step {index % steps}" if timed else "")

    with _naming_episodes("logits", "action_mask"):
        policy = read_policy(request, logits, len(leading), name_step, limits, live)
    actions = _read_padded(request.actions, "actions", limits)
    shape = (*leading, *policy.layout.sample_shape)
    require_shape(actions, shape, "actions", "one sample for each step")
    actions = _finite_where(actions, live, "actions").reshape(policy.problems, -1)
    actions = check_actions(actions, policy, live, name_step)
    log_probs = _read_log_probs(request.behavior_log_probs, rewards, leading, live, limits)
    if log_probs is not None and actions.dtype.kind == "i":
        _check_probabilities(log_probs)
    return Steps(policy, actions.reshape(len(rewards), steps, -1), timed, log_probs)


def _read_log_probs(
    value: object, rewards: Array, leading: tuple[int, ...], live: Array | None, limits: Limits
) -> Array | None:
    if value is None:
        return None
    field = "behavior_log_probs"
    log_probs = _read_padded(value, field, limits)
    if len(leading) == 2 and log_probs.shape == rewards.shape != leading:
        # With one reward for each episode, only the sum over its steps matters.
        log_probs = np.pad(log_probs[:, None], ((0, 0), (0, leading[1] - 1)))
    require_shape(log_probs, leading, field, "one for each step, summed over its variables")
    return _finite_where(log_probs, live, field).reshape(len(rewards), -1)


def _check_probabilities(log_probs: Array) -> None:
    if (faults := (log_probs > _LOG_PROB_ROUNDING).any(1)).any():
        raise InvalidRequest(
            f"behavior_log_probs of episode {faults.argmax()} is above 0. "
            "Send logarithms of probabilities."
        )
