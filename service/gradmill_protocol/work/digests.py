"""Telling whether two requests under one Idempotency-Key mean the same.

Digests are stored with their jobs, so a request's digest must be the same in every release. A
field that was added later therefore counts only where it differs from its default.
"""

import hashlib
from typing import Any

import msgspec
from msgspec.structs import fields, replace

from gradmill_protocol.work import stored
from gradmill_protocol.work.estimates import Callback, Estimate
from gradmill_protocol.work.kinds import Compare

# The fields with defaults that the first release had. It counted them whatever their value.
_ALWAYS_COUNTED = frozenset(
    {"state", "problem_ids", "deterministic", "differentiable", "separable", "temperature"}
    | {"sizes", "k", "total_count"}
)


def digest_of_request(work: Estimate | Compare, *, seeded: bool) -> str:
    """Of what was meant, so that a retry may order or spell its fields differently."""
    if isinstance(work, Compare):
        meant: Estimate | Compare = replace(work, estimate=_meant(work.estimate, seeded))
    else:
        meant = _meant(work, seeded)
    return hashlib.sha256(stored.pack(_counted(meant))).hexdigest()


def full_digest(work: Estimate | Compare, *, seeded: bool) -> str:
    """What is stored now: `digest_of_request`, and after a space the limits of a callback's calls.

    That digest cannot tell a limit that was left out from one at the first release's default.
    """
    reward = (work.estimate if isinstance(work, Compare) else work).reward
    limits = f" {reward.max_rows} {reward.timeout_s}" if isinstance(reward, Callback) else ""
    return digest_of_request(work, seeded=seeded) + limits


def matches(stored_digest: str, full: str) -> bool:
    return stored_digest in (full, full.partition(" ")[0])


def _meant(work: Estimate, seeded: bool) -> Estimate:
    reward = work.reward
    if isinstance(reward, Callback):
        context, headers = msgspec.to_builtins([reward.context, reward.headers], order="sorted")
        # The first release filled in these two when they were left out.
        limits = {"max_rows": reward.max_rows or 4096, "timeout_s": reward.timeout_s or 60.0}
        reward = replace(reward, context=context, headers=headers, **limits)
    return replace(work, reward=reward, seed=work.seed if seeded else -1)


def _counted(value: Any) -> Any:
    if isinstance(value, list):
        return [_counted(item) for item in value]
    if not isinstance(value, msgspec.Struct):
        return value
    tag = value.__struct_config__.tag
    counted = {} if tag is None else {"type": tag}
    for field in fields(value):
        item = getattr(value, field.name)
        at_default = type(item) is type(field.default) and item == field.default
        if field.name in _ALWAYS_COUNTED or not at_default:
            counted[field.name] = _counted(item)
    return counted
