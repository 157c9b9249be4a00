"""Rewards given as a table or as factors."""

from collections import defaultdict
from contextlib import suppress
from functools import cache
from typing import Annotated, Any

import msgspec
import numpy as np

from gradmill_protocol.requests.estimates import Factor, Reward
from gradmill_protocol.wire.errors import InvalidRequest
from gradmill_protocol.wire.fields import parse
from gradmill_protocol.wire.limits import Limits
from gradmill_protocol.wire.tensors import Array, read_finite, require_shape
from gradmill_protocol.work.estimates import FactorGroup, Tables
from gradmill_protocol.work.layout import Layout, Policy


class _PlainFactor(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """The usual form of a `Factor`, which msgspec reads with no call to Python."""

    variables: Annotated[list[Annotated[int, msgspec.Meta(ge=0)]], msgspec.Meta(min_length=1)]
    table: Any


def read_tables(reward: Reward, policy: Policy, batched: bool, limits: Limits) -> Tables:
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
