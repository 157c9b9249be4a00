"""The size limits of crediting by terms, and an upper bound on what it costs within them."""

from gradmill_protocol.catalog import auto_costs
from gradmill_protocol.work.estimates import Estimate
from gradmill_protocol.work.plans import BLOCK_ELEMENTS
from gradmill_protocol.work.terms import Terms, learned_values

# With fewer rows, a surrogate for each term gains too little for its time.
LEAST_FITTED_ROWS = 16
# Above this share of all pairs, a matrix product is quicker than visiting the listed ones.
_DENSE_SHARE = 1 / 8
# What the terms' surrogates may take for one problem, in seconds of one core.
_MOST_FIT_SECONDS = 2.0
_SECONDS_PER_CHUNK, _SECONDS_PER_VALUE, _SECONDS_PER_PRODUCT = 1.5e-3, 4e-8, 5e-10
_BYTES_PER_VALUE, _BYTES_PER_LEARNED_VALUE = 96, 100


def is_dense(pairs: int, terms: int, variables: int) -> bool:
    return pairs >= _DENSE_SHARE * terms * variables


def learns(estimate: Estimate) -> bool:
    return bool(estimate.reward.terms and estimate.reward.terms.learn and estimate.state)


def row_size(estimate: Estimate, terms: Terms) -> int:
    """The numbers that crediting one row holds: its scores, its terms and its listed pairs."""
    layout, pairs = estimate.policy.layout, len(terms.variables)
    listed = 0 if is_dense(pairs, terms.count, layout.variables) else pairs
    return layout.parameters + terms.count + listed


def fitted_rows(estimate: Estimate, terms: Terms, rows: int) -> int:
    """How many of a replicate's rows the terms' surrogates can afford to fit; 0 for none."""
    layout = auto_costs.fitted_layout(estimate.policy.layout)
    fitted = auto_costs.split_budget(layout, rows, race=False)[1] if layout else 0
    for_a_problem = min(_MOST_FIT_SECONDS, auto_costs.MOST_SECONDS / estimate.policy.problems)
    while fitted >= LEAST_FITTED_ROWS:
        if _fit_seconds(estimate, terms, rows, fitted) <= for_a_problem * rows / estimate.samples:
            return fitted
        fitted = fitted * 3 // 4
    return 0


def upper_bound(estimate: Estimate, terms: Terms) -> tuple[float, int]:
    """Seconds and bytes, on top of `auto`'s own."""
    policy, samples, size = estimate.policy, estimate.samples, row_size(estimate, terms)
    rows = min(samples, auto_costs.MOST_VALUES // size + 2)
    values = policy.problems * samples * size
    learned = learned_values(policy.layout, terms.count) * learns(estimate)
    products = policy.problems * samples * (learned + len(terms.variables) / _DENSE_SHARE)
    seconds = _SECONDS_PER_CHUNK * (1 + values // BLOCK_ELEMENTS) + products * _SECONDS_PER_PRODUCT
    seconds += (values + learned + len(terms.variables)) * _SECONDS_PER_VALUE
    if fitted := fitted_rows(estimate, terms, rows):
        seconds += policy.problems * samples / rows * _fit_seconds(estimate, terms, rows, fitted)
    chunk = _BYTES_PER_VALUE * (rows * size + len(terms.variables))
    return seconds, chunk + _BYTES_PER_LEARNED_VALUE * learned


def _fit_seconds(estimate: Estimate, terms: Terms, rows: int, fitted: int) -> float:
    layout = auto_costs.fitted_layout(estimate.policy.layout)
    assert layout is not None
    # A scope that is learned may grow to every variable.
    typical = layout.variables if learns(estimate) else len(terms.variables) // terms.count
    scope = auto_costs.narrowed(layout, min(max(typical, 2), layout.variables))
    return (terms.count + 1) * auto_costs.FitSize(scope, rows, fitted, 0, 7).seconds
