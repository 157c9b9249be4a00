"""A request's `reward`: its tables or its callback, its traits and its terms.

No message quotes a URL or a header's value.
"""

import math
import re
from collections import defaultdict
from contextlib import suppress
from functools import cache
from itertools import chain
from typing import Annotated, Any
from urllib.parse import urlsplit

import msgspec
import numpy as np
from msgspec.structs import asdict

from gradmill_protocol.requests import EstimateRequest, Factor, Reward, RewardTraits, TermsFields
from gradmill_protocol.wire.encoding import JSON, MSGPACK, encode
from gradmill_protocol.wire.errors import InvalidRequest, InvalidState, LimitExceeded, quoted
from gradmill_protocol.wire.fields import parse
from gradmill_protocol.wire.limits import Limits
from gradmill_protocol.wire.tensors import Array, read_finite, require_shape
from gradmill_protocol.work.estimates import (
    AnyReward,
    Callback,
    Estimate,
    ExternalReward,
    FactorGroup,
    Tables,
)
from gradmill_protocol.work.layout import Layout, Policy
from gradmill_protocol.work.terms import MOST_LEARNED_VALUES, ODDS, Terms, learned_values

# Saying that a table is deterministic or differentiable is true, and harmless.
_OPTIONS_OF = {
    "table": {"table", "joint", "deterministic", "differentiable"},
    "factors": {"factors", "deterministic", "differentiable"},
    "url": Reward.model_fields.keys() - {"table", "joint", "factors"},
}
_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]{1,256}")
_HEADER_VALUE = re.compile(r"[\t\x20-\x7e]{0,8192}")
_MOST_HEADERS = 64
_WORKERS_HEADERS = re.compile(
    r"host|connection|upgrade|expect|te|accept-encoding|transfer-encoding"
    r"|content-(length|type|encoding)|webhook-.*",
    re.IGNORECASE,
)


def read_reward(request: EstimateRequest, policy: Policy, limits: Limits) -> AnyReward:
    reward = request.reward
    kinds = [kind for kind in _OPTIONS_OF if kind in reward.model_fields_set]
    # With `samples` of 0 nothing is evaluated, so the rewards need no source.
    if request.samples == 0 and not kinds:
        return read_traits(reward, policy, limits)
    if len(kinds) != 1:
        raise InvalidRequest(
            "reward needs exactly one of `table`, `factors` and `url`. "
            "To compute rewards yourself, use /v1/ask."
        )
    if misplaced := reward.model_fields_set - _OPTIONS_OF[kinds[0]]:
        raise InvalidRequest(f"reward.{min(misplaced)} is no option of `{kinds[0]}`. Leave it out.")
    if reward.url is None:
        return _read_tables(reward, policy, request.batched, limits)
    _check_context(reward.context, limits)
    callback = Callback(
        **asdict(traits := read_traits(reward, policy, limits)),
        url=_read_url(reward.url.strip()),
        context=reward.context,
        headers=_read_headers(reward.headers),
        media_type=MSGPACK if reward.format == "msgpack" else JSON,
        max_rows=reward.max_rows,
        timeout_s=reward.timeout_s and min(reward.timeout_s, limits.max_deadline_s),
        concurrency=reward.concurrency,
    )
    return traits if request.samples == 0 else callback


def read_traits(traits: RewardTraits, policy: Policy, limits: Limits) -> ExternalReward:
    fields = {name: getattr(traits, name) for name in RewardTraits.model_fields}
    fields["terms"] = traits.terms and _read_terms(traits.terms, policy.layout, limits)
    return ExternalReward(**fields)


def _read_terms(fields: TermsFields, layout: Layout, limits: Limits) -> Terms:
    scopes, count = fields.scopes, fields.count or len(fields.scopes or ())
    if not count:
        raise InvalidRequest(
            "reward.terms needs `count`, or `scopes` with one entry for each term."
        )
    limits.check("max_terms", count, "reward.terms", "Add up terms that share their variables.")
    if scopes is None:
        return Terms(np.full(count, -1), np.empty(0, np.int64), fields.learn)
    if len(scopes) != count:
        raise InvalidRequest(
            f"reward.terms.scopes has {len(scopes):,} entries, but count is {count:,}. Send one "
            "for each term: a list of its variables, or null if they are unknown."
        )
    sizes = np.array([-1 if scope is None else len(scope) for scope in scopes])
    variables = np.fromiter(chain.from_iterable(filter(None, scopes)), np.int64)
    if (outside := variables >= layout.variables).any():
        term = np.searchsorted(sizes.clip(0).cumsum(), place := outside.argmax(), "right")
        raise InvalidRequest(
            f"reward.terms.scopes[{term}] names variable {variables[place]}, but a problem has "
            f"{layout.variables:,} variables, numbered from 0."
        )
    if layout.variables > 2 and variables.max(initial=0) <= 1 and (sizes == layout.variables).any():
        raise InvalidRequest(
            "reward.terms.scopes looks like a mask of 0s and 1s. List the numbers of each term's "
            "variables instead: [0, 2] for the mask [1, 0, 1]."
        )
    return Terms(sizes, variables, fields.learn)


def check_learned_terms(estimate: Estimate) -> None:
    terms, state = estimate.reward.terms, estimate.state
    if not (terms and terms.learn and state and estimate.estimator == "auto"):
        return
    if (values := learned_values(estimate.policy.layout, terms.count)) > MOST_LEARNED_VALUES:
        raise LimitExceeded(
            f"Learning which variables move which terms would keep {values:,} numbers, which is "
            f"over the limit of {MOST_LEARNED_VALUES:,}. Add up related terms, or declare the "
            "scopes and set reward.terms.learn to false."
        )
    odds = state.learned.get(ODDS)
    if odds is not None and odds.ndim == 2 and (before := odds.shape[1]) not in (0, terms.count):
        raise InvalidState(
            f'state was made for {before:,} terms, not {terms.count:,}. Start again with "new".'
        )


def _read_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not (valid and url.isprintable()):
        raise InvalidRequest("reward.url must be a URL such as https://example.com/reward.")
    return url


def _read_headers(headers: dict[str, str]) -> dict[str, str]:
    if len(headers) > _MOST_HEADERS:
        raise InvalidRequest(f"reward.headers may hold at most {_MOST_HEADERS} headers.")
    for name, value in headers.items():
        if not _HEADER_NAME.fullmatch(name):
            raise InvalidRequest(
                "reward.headers has a name that HTTP does not allow. Use letters, digits and -."
            )
        if _WORKERS_HEADERS.fullmatch(name):
            raise InvalidRequest(f"reward.headers: the worker sets {quoted(name)}. Leave it out.")
        if not _HEADER_VALUE.fullmatch(value.strip()):
            raise InvalidRequest(
                f"reward.headers[{quoted(name)}] must be one line of ASCII, at most 8,192 long."
            )
    return {name: value.strip() for name, value in headers.items()}


def _check_context(context: Any, limits: Limits) -> None:
    """It must come back unchanged, through the queue and in either format."""
    hint = "Send a key to the data instead."
    try:
        size = len(encode(context, JSON))
    except TypeError:
        raise InvalidRequest(
            "reward.context must be JSON: text keys, no binary data, integers of at most 64 bits."
        ) from None
    limits.check("max_context_bytes", size, "Bytes of reward.context", hint)
    level, depth = [context], 0
    while level:
        if not all(type(item) is not float or math.isfinite(item) for item in level):
            raise InvalidRequest("reward.context holds NaN or Infinity, which JSON cannot carry.")
        if not all(isinstance(item, dict | list | str | int | float | None) for item in level):
            raise InvalidRequest("reward.context must be JSON: it holds a msgpack extension.")
        limits.check("max_depth", depth, "Nesting of reward.context", hint)
        level = [
            child
            for item in level
            if isinstance(item, dict | list)
            for child in (item.values() if isinstance(item, dict) else item)
        ]
        depth += 1


class _PlainFactor(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """The usual form of a `Factor`, which msgspec reads with no call to Python."""

    variables: Annotated[list[Annotated[int, msgspec.Meta(ge=0)]], msgspec.Meta(min_length=1)]
    table: Any


def _read_tables(reward: Reward, policy: Policy, batched: bool, limits: Limits) -> Tables:
    layout = policy.layout
    if not layout.family.is_choice:
        raise InvalidRequest(
            f"Tables serve categorical and Bernoulli variables, not {layout.distribution}. "
            "Give `reward.url`, or use /v1/ask."
        )
    batch = (policy.problems,) if batched else ()
    if reward.factors is not None:
        return _read_factors(reward.factors, layout, batch, limits)
    table = read_finite(reward.table, "reward.table", limits)
    if _is_joint(table.shape, reward.joint, layout, batch, limits):
        variables = np.arange(layout.variables)[None]
        sizes = table.shape[len(batch) :]
        return Tables([FactorGroup(sizes, variables, table.reshape(policy.problems, 1, -1))])
    if layout.family.has_category_axis:
        table = layout.to_engine(table.reshape(-1, *layout.shape), 0.0)
    tables = table.reshape(policy.problems, layout.variables, layout.categories)
    variables = np.arange(layout.variables)[:, None]
    return Tables([FactorGroup((layout.categories,), variables, tables)], separable=True)


def _is_joint(
    shape: tuple[int, ...],
    said: bool | None,
    layout: Layout,
    batch: tuple[int, ...],
    limits: Limits,
) -> bool:
    summed = (*batch, *layout.shape, *((2,) if layout.family.is_bit else ()))
    joint = None
    if layout.variables <= limits.max_depth:
        joint = (*batch, *map(layout.size_of, range(layout.variables)))
    fits_summed, fits_joint = shape == summed and not said, shape == joint and said is not False
    if fits_summed and fits_joint and layout.variables > 1:
        raise InvalidRequest(
            "reward.table could be a joint payoff table, or a row of rewards for each variable. "
            "Set `reward.joint` to true for the first, or false for the second."
        )
    if fits_summed or fits_joint:
        return not fits_summed
    options = [] if said else [f"{list(summed)} for each variable to earn its own entry"]
    if said or (said is None and joint != summed):
        axes = list(joint) if joint else "one axis for each variable"
        options.append(f"{axes} for a joint table")
    raise InvalidRequest(f"reward.table has shape {list(shape)}. It needs {', or '.join(options)}.")


def _read_factors(
    given: list[Any], layout: Layout, batch: tuple[int, ...], limits: Limits
) -> Tables:
    limits.check("max_factors", len(given), "reward.factors", "Merge some, or use a callback.")
    try:
        factors: list[Any] = msgspec.convert(given, list[_PlainFactor])
    except msgspec.ValidationError:
        factors = [parse(Factor, each, f"reward.factors[{at}]") for at, each in enumerate(given)]
    by_sizes: dict[tuple[int, ...], list[int]] = defaultdict(list)
    count, size_of, longest = layout.variables, cache(layout.size_of), limits.max_depth
    for index, factor in enumerate(factors):
        if len(variables := factor.variables) > longest:
            field = f"reward.factors[{index}].variables"
            limits.check("max_depth", len(variables), field, "Use a callback.")
        if max(variables) >= count:
            raise InvalidRequest(
                f"reward.factors[{index}].variables names variable {max(variables)}, but they are "
                f"numbered 0 to {count - 1}."
            )
        if len(set(variables)) < len(variables):
            raise InvalidRequest(
                f"reward.factors[{index}].variables names a variable twice. List each once."
            )
        by_sizes[tuple(map(size_of, variables))].append(index)
    groups, elements = [], 0
    for sizes, members in by_sizes.items():
        tables = _read_alike({i: factors[i].table for i in members}, batch, sizes, limits)
        elements += tables.size
        limits.check("max_elements", elements, "Elements of reward.factors", "Split the batch.")
        tables = tables.reshape(len(members), *(batch or (1,)), -1).swapaxes(0, 1)
        listed = np.array([factors[index].variables for index in members])
        groups.append(FactorGroup(sizes, listed, np.ascontiguousarray(tables)))
    return Tables(groups)


def _read_alike(
    tables: dict[int, Any], batch: tuple[int, ...], sizes: tuple[int, ...], limits: Limits
) -> Array:
    """[factors, *batch, *sizes]. They are read as one tensor. If that fails, they are read one by
    one, which takes tables in different forms and names the one at fault."""
    with suppress(InvalidRequest):
        every = read_finite(_as_one_tensor(list(tables.values())), "reward.factors", limits)
        if every.shape[1:] == batch + sizes:
            return every
    axes, arrays = "the batch, then one axis" if batch else "one axis", []
    for index, table in tables.items():
        array = read_finite(table, field := f"reward.factors[{index}].table", limits)
        arrays.append(
            require_shape(array, batch + sizes, field, f"{axes} for each of its variables")
        )
        elements = len(arrays) * array.size
        limits.check("max_elements", elements, "Elements of reward.factors", "Split the batch.")
    return np.stack(arrays)


def _as_one_tensor(tables: list[Any]) -> object:
    """Packed tensors that differ only in their data become one. So do lists, as they are."""
    match first := tables[0]:
        case {"dtype": str(dtype), "shape": list(shape), "data": bytes(data)} if (
            dtype.lower() != "bits"
        ):
            alike = (t for t in tables if type(t) is dict and t | {"data": data} == first)
            parts = [part for t in alike if type(part := t.get("data")) is bytes]
            if len(parts) == len(tables) and set(map(len, parts)) == {len(data)}:
                return first | {"shape": [len(tables), *shape], "data": b"".join(parts)}
    return tables
