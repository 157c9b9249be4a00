"""Rewards given as a table or as factors."""

from collections import defaultdict

import numpy as np

from gradmill_protocol.requests.estimates import Factor, Reward
from gradmill_protocol.wire.errors import InvalidRequest
from gradmill_protocol.wire.limits import Limits
from gradmill_protocol.wire.tensors import Array, read_finite, require_shape
from gradmill_protocol.work.estimates import FactorGroup, Tables
from gradmill_protocol.work.layout import Layout, Policy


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
    fits_summed, fits_joint = shape == summed and said is not True, shape == joint
    fits_joint = fits_joint and said is not False
    if fits_summed and fits_joint and layout.variables > 1:
        raise InvalidRequest(
            "reward.table could be a joint payoff table, or a row of rewards for each variable. "
            "Set `reward.joint` to true for the first, or false for the second."
        )
    if fits_summed or fits_joint:
        return not fits_summed
    options = []
    if said is not True:
        options.append(f"{list(summed)} for each variable to earn its own entry")
    if said is not False and (said or joint != summed):
        options.append(
            f"{list(joint) if joint else 'one axis for each variable'} for a joint table"
        )
    raise InvalidRequest(f"reward.table has shape {list(shape)}. It needs {', or '.join(options)}.")


def _read_factors(
    factors: list[Factor], layout: Layout, batch: tuple[int, ...], limits: Limits
) -> Tables:
    by_sizes: dict[tuple[int, ...], list[tuple[list[int], Array]]] = defaultdict(list)
    count, elements = layout.variables, 0
    for index, factor in enumerate(factors):
        field = f"reward.factors[{index}]"
        limits.check("max_depth", len(factor.variables), f"{field}.variables", "Use a callback.")
        if max(factor.variables) >= count:
            raise InvalidRequest(
                f"{field}.variables names variable {max(factor.variables)}, but they are "
                f"numbered 0 to {count - 1}."
            )
        if len(set(factor.variables)) < len(factor.variables):
            raise InvalidRequest(f"{field}.variables names a variable twice. List each once.")
        sizes = tuple(map(layout.size_of, factor.variables))
        table = read_finite(factor.table, f"{field}.table", limits)
        axes = "the batch, then one axis" if batch else "one axis"
        require_shape(table, batch + sizes, f"{field}.table", f"{axes} for each of its variables")
        elements += table.size
        limits.check("max_elements", elements, "Elements of reward.factors", "Split the batch.")
        by_sizes[sizes].append((factor.variables, table.reshape(*(batch or (1,)), -1)))
    return Tables(
        [
            FactorGroup(
                sizes,
                np.array([variables for variables, _ in members]),
                np.stack([table for _, table in members], axis=1),
            )
            for sizes, members in by_sizes.items()
        ]
    )
