"""Requests under /v1/studies."""

import hashlib
import math
import secrets
import unicodedata
from typing import Any

import numpy as np

from gradmill_protocol import requests
from gradmill_protocol.studies.rows import Definition
from gradmill_protocol.studies.study import Added, Study
from gradmill_protocol.studies.variables import Variable, nearest_samples
from gradmill_protocol.validation.settings import read_settings, read_variables
from gradmill_protocol.wire.errors import Conflict, InvalidRequest, quoted
from gradmill_protocol.wire.fields import parse
from gradmill_protocol.wire.limits import DEFAULT_DEADLINE_S, Limits
from gradmill_protocol.wire.tensors import Array, is_empty, read_tensor, refuse_any, require_finite
from gradmill_protocol.work.kinds import FindBest, Suggest


def read_name(text: str, noun: str = "study", *, new: bool = False) -> str:
    """Surrounding space, and how an accent is encoded, make no other name. Letter case does."""
    name = text.strip().removeprefix("\ufeff")
    # Normalising is slow on a long text, and shortens none to an eighth.
    if len(name) <= 8 * requests.LONGEST_NAME:
        name = unicodedata.normalize("NFC", name)
    if not 0 < len(name) <= requests.LONGEST_NAME:
        raise InvalidRequest(f"A {noun}'s name must have 1 to {requests.LONGEST_NAME} characters.")
    if new and (name[0].isspace() or name[0] == "\ufeff"):
        raise InvalidRequest(
            f"The {noun}'s name starts with a byte-order mark and a space, or two. Remove them."
        )
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in name):
        raise InvalidRequest(
            f"The {noun}'s name, {quoted(name)}, holds a control character or is not UTF-8."
        )
    if name in (".", ".."):
        raise InvalidRequest(f"A URL cannot hold the name {quoted(name)}. Choose another.")
    return name


def read_definition(document: object, limits: Limits) -> Definition:
    request = parse(requests.StudyRequest, document)
    if (request.variables is None) == (request.sizes is None):
        raise InvalidRequest("Send either `variables`, with names and values, or `sizes`.")
    if request.variables and request.ordered:
        raise InvalidRequest("With `variables`, `ordered` goes inside each variable.")
    variables = read_variables(request.variables or [])
    sizes = tuple(request.sizes or (variable.size for variable in variables))
    if request.ordered and len(request.ordered) != len(sizes):
        raise InvalidRequest(
            f"ordered has {len(request.ordered):,} entries, but there are {len(sizes):,} "
            "variables. Send true or false for each."
        )
    check_sizes(sizes, limits)
    ordered = (
        [variable.ordered for variable in variables] or request.ordered or [False] * len(sizes)
    )
    return Definition(sizes, request.deterministic, tuple(ordered), variables, request.minimize)


def check_sizes(sizes: tuple[int, ...], limits: Limits) -> None:
    limits.check("max_study_variables", len(sizes), "Variables of a study", "Use fewer.")
    limits.check(
        "max_study_values",
        sum(sizes),
        "The sum of a study's sizes",
        "Use fewer values, or a larger `step`.",
    )


def check_same(stored: Definition, given: Definition) -> None:
    for field in ("variables", "sizes", "deterministic", "ordered", "minimize"):
        if getattr(stored, field) != getattr(given, field):
            raise Conflict(
                f"A study of this name exists, and its `{field}` differs: "
                f"{difference(getattr(stored, field), getattr(given, field))}. "
                "Use another name, or delete that study."
            )


def difference(stored: bool | tuple[Any, ...], given: bool | tuple[Any, ...]) -> str:
    if not (isinstance(stored, tuple) and isinstance(given, tuple)):
        return f"it is {stored}".lower()
    if len(stored) != len(given):
        kind = "named " if isinstance((stored or given)[0], Variable) else ""
        return f"it has {len(stored):,} {kind}variables, not {len(given):,}"
    at = next(variable for variable, value in enumerate(stored) if value != given[variable])
    if isinstance(stored[at], Variable):
        return f"variable {at}, {quoted(stored[at].name)}, was defined otherwise"
    return f"variable {at} has {stored[at]}, not {given[at]}".lower()


def read_rows(document: object, definition: Definition, key: str | None, limits: Limits) -> Added:
    request = parse(requests.StudyRowsRequest, document)
    if request.samples is None and request.settings is None:
        raise InvalidRequest("Send the rows as `samples`, or by name as `settings`.")
    samples, coordinates = _read_either(request, definition, limits)
    rewards = np.zeros(0)
    if not is_empty(request.rewards):
        rewards = read_tensor(request.rewards, "rewards", limits, booleans=True, nulls=True)
        rewards = rewards.astype(np.float64)
        require_finite(np.where(np.isnan(rewards), 0, rewards), "rewards")
    if rewards.shape not in ((len(samples),), (len(samples), 1)):
        raise InvalidRequest(
            f"rewards has shape {list(rewards.shape)}, but there are {len(samples):,} rows. "
            "Send a list with one reward for each row, in order."
        )
    # There are many bit patterns of NaN, and the digest must not tell them apart.
    rewards = np.where(np.isnan(rewards), np.nan, rewards).ravel()
    added = Added(samples, rewards, coordinates=coordinates, replace=request.replace)
    if key is not None:
        rows = samples if coordinates is None else coordinates
        content = rows.tobytes() + rewards.tobytes() + b"replace" * request.replace
        added.key, added.digest = f"request {key}", hashlib.sha256(content).hexdigest()[:16]
    return added


def check_room(study: Study, rows: int, limits: Limits) -> None:
    """Refuse `rows` more, if they would take the study past its limits."""
    reserved = sum(each.rows for each in study.reserved.values())
    total = study.evaluations + reserved + rows
    # Settings may lie between the points of a range's grid.
    if study.definition.deterministic and not study.definition.has_range:
        total = min(total, math.prod(study.definition.sizes))
    hint = "Start another study, with the rows that still matter."
    if reserved:
        hint = f"That includes {reserved:,} for open asks and unfinished jobs. {hint}"
    limits.check("max_study_rows", total, "Rows of the study", hint)
    elements = total * len(study.definition.sizes)
    limits.check("max_study_elements", elements, "Rows x variables of the study", hint)


def read_release(document: object, definition: Definition, limits: Limits) -> Array | None:
    """None for all pending rows."""
    request = parse(requests.ReleaseRequest, document)
    if request.samples is None and request.settings is None:
        return None
    return _read_either(request, definition, limits)[0]


def read_suggest(document: object, study: Study, limits: Limits) -> Suggest:
    request = parse(requests.SuggestRequest, document)
    size = request.count * study.definition.row_bytes
    limits.check("max_json_bytes", size, "Bytes of the suggested rows", "Ask for fewer.")
    seed = secrets.randbelow(requests.LARGEST_SEED + 1) if request.seed is None else request.seed
    return Suggest(
        *_about(study), request.count, seed, request.remaining, request.total, request.patience_s
    )


def find_best(study: Study) -> FindBest:
    return FindBest(*_about(study))


def _about(study: Study) -> tuple[str, str, int, int, int, float]:
    head, definition = study.head, study.definition
    uneven = sum(definition.ordered) + len(set(definition.sizes))
    return head.name, head.id, study.evaluations, len(definition.sizes), uneven, DEFAULT_DEADLINE_S


def _read_either(
    request: requests.ReleaseRequest, definition: Definition, limits: Limits
) -> tuple[Array, Array | None]:
    """The samples, and their coordinates if the study has names. A reply's rows hold both forms."""
    if request.settings is None:
        samples = _read_samples(request.samples, definition, limits)
        return samples, definition.coordinates_at(samples) if definition.variables else None
    coordinates = read_settings(request.settings, definition.variables)
    samples = nearest_samples(coordinates, definition.variables).astype(definition.dtype)
    given = (
        samples if request.samples is None else _read_samples(request.samples, definition, limits)
    )
    if not np.array_equal(given, samples):
        raise InvalidRequest("`samples` and `settings` are different rows. Send one of the two.")
    return samples, coordinates


def _read_samples(value: object, definition: Definition, limits: Limits) -> Array:
    sizes = np.array(definition.sizes)
    if is_empty(value):
        return np.zeros((0, len(sizes)), definition.dtype)
    samples = read_tensor(value, "samples", limits, booleans=True)
    if samples.ndim == 1 and len(sizes) == 1:
        samples = samples[:, None]
    # Variables on several axes, as an ask may have them, count in row-major order.
    if samples.ndim < 2 or samples[0].size != len(sizes):
        raise InvalidRequest(
            f"samples has shape {list(samples.shape)} but needs [rows, {len(sizes)}]: "
            "a list of rows, each with a value for every variable."
        )
    limits.check("max_study_rows", len(samples), "Rows of the request", "Send fewer.")
    grid = sizes.reshape(samples.shape[1:])
    faults = ~((samples >= 0) & (samples < grid))
    if samples.dtype.kind == "f":
        faults |= samples != np.floor(samples)
    most = sizes[faults.argmax() % len(sizes)] - 1
    hint = f". That variable takes the whole numbers from 0 to {most:,}."
    refuse_any(faults, samples, "samples", hint)
    return samples.reshape(len(samples), -1).astype(definition.dtype)
