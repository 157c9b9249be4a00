"""What `auto` does for subsets and mixed problems. Their surrogates are those of independent
choices, so their sizes and prices are those of a request that has only such variables."""

import numpy as np
from msgspec import structs

from gradmill_protocol.catalog.auto_costs import Recipe, choose_recipe, longest_race_seconds
from gradmill_protocol.wire.errors import LimitExceeded
from gradmill_protocol.work.estimates import Estimate, ExternalReward
from gradmill_protocol.work.layout import Layout, Policy

# A deterministic reward's subsets are drawn all at once, so that every repeat is found.
_MOST_SUBSET_VALUES = 2**25
_MOST_VALUES_AT_ONCE = 2**23
_LEAST_ROWS = 8
# Bits beside a variable of many categories are padded to its size. Past this, none is fitted.
_MOST_PADDING = 16
_SMALL_TABLE = 2**12


def choose_compound_recipe(estimate: Estimate) -> Recipe | None:
    """None where RLOO is as good, and for problems of other kinds."""
    layout, samples = estimate.policy.layout, estimate.samples
    stand_in = fitted_request(estimate)
    recipe = None if stand_in is estimate else choose_recipe(stand_in)
    if recipe is not None and layout.family.is_subset:
        recipe = structs.replace(recipe, surrogate="linear")
    if layout.family.is_subset and estimate.reward.deterministic:
        recipe = structs.replace(recipe or Recipe("plain", "constant"), replicates=1)
        return structs.replace(recipe, draws="race" if subset_race_seconds(estimate) else "plain")
    if recipe is None:
        return None
    replicates = max(recipe.replicates, -(-samples * layout.row_size // _MOST_VALUES_AT_ONCE))
    if samples // replicates < _LEAST_ROWS:
        return None
    return structs.replace(recipe, draws="plain", replicates=replicates)


def subset_race_seconds(estimate: Estimate) -> float:
    """0 where there is no race. Its beam goes through the items as if they were bits."""
    if not estimate.policy.layout.family.is_subset:
        return 0.0
    bits = structs.replace(fitted_request(estimate), reward=estimate.reward)
    return longest_race_seconds(bits) or 0.0


def check_subsets_fit(layout: Layout, samples: int) -> None:
    """For a deterministic reward whose subsets are not all listed."""
    if layout.family.is_subset and (values := samples * layout.variables) > _MOST_SUBSET_VALUES:
        raise LimitExceeded(
            f"samples x items: {values:,} is over the limit of {_MOST_SUBSET_VALUES:,} for `auto` "
            "on a deterministic reward of subsets. Lower `samples`, or use `rloo`."
        )


def fitted_request(estimate: Estimate) -> Estimate:
    """With only the variables that the surrogate of a subset or a mixed problem sees. To it, the
    other parts are noise. Any other request is returned as it is."""
    policy, layout = estimate.policy, estimate.policy.layout
    if layout.family.is_subset:
        policy = Policy(Layout("bernoulli", layout.shape), policy.logits, policy.temperature)
    elif (choices := choices_of(layout)) is not None:
        policy = Policy(choices, _logits_of_choices(policy, choices), policy.temperature)
    else:
        return estimate
    return structs.replace(estimate, policy=policy, reward=ExternalReward(), state=None)


def choices_of(layout: Layout) -> Layout | None:
    """A mixed problem's categorical and Bernoulli parts as one, if there are any to fit."""
    parts = [member for member in layout.members if member.family.is_choice]
    if not parts:
        return None
    variables = sum(part.variables for part in parts)
    if all(part.family.is_bit for part in parts):
        return Layout("bernoulli", (variables,))
    joined = Layout("categorical", (variables, max(part.categories for part in parts)))
    affordable = joined.parameters <= max(_MOST_PADDING * layout.parameters, _SMALL_TABLE)
    return joined if affordable else None


def _logits_of_choices(policy: Policy, choices: Layout) -> np.ndarray:
    parts = [policy.part(part) for part in policy.layout.parts if part.layout.family.is_choice]
    if choices.family.is_bit:
        return np.concatenate([part.logits for part in parts], axis=1)
    joined = np.full((policy.problems, *choices.shape), -np.inf, policy.logits.dtype)
    stop = 0
    for part in parts:
        own = joined[:, stop : (stop := stop + part.layout.variables), : part.layout.categories]
        if part.layout.family.is_bit:
            own[..., 0], own[..., 1] = 0, part.logits
        else:
            own[...] = part.logits
    return joined
