"""The bytes that an estimate takes. They fill a worker's budget, and bound what is admitted.

A rate that is too low lets a request past the stated bound, and one that is too high refuses a
request that would fit. `make limits ARGS=memory` shows each estimator's memory beside its price.
"""

from gradmill_protocol.catalog.costs import SET_NODES
from gradmill_protocol.catalog.workload import Workload, sends_points
from gradmill_protocol.wire.encoding import JSON
from gradmill_protocol.work.estimates import DEFAULT_MAX_ROWS, BlackBox, Callback, Estimate, Tables
from gradmill_protocol.work.layout import Layout
from gradmill_protocol.work.plans import BLOCK_ELEMENTS

MAX_CALL_BYTES = 32 * 2**20
"""Whatever `max_rows` says, a call carries no more than this, unless one row is larger."""
AHEAD_BYTES = 256 * 2**20
"""A job stops asking while the rows that wait for rewards hold this much."""
JSON_BYTES_PER_GRADIENT = 24
"""The text of one number of a callback's `gradients`."""

# An element of an ordinary chunk lives in several float64 temporaries at once.
BYTES_PER_BLOCK_ELEMENT = 64
# One problem is never split. Its distribution, moments and error bars take this much for each
# logit. RLOO keeps twice the sums where a sample is not an index or a bit, and none for a category
# that was not drawn.
_BYTES_PER_LOGIT, _BYTES_PER_SQUARED_LOGIT, _BYTES_PER_SPARSE_LOGIT = 96, 168, 40
_BYTES_PER_TABLE_ENTRY = 26
_BYTES_PER_ROW = 64
# For each element of a replicate, as `Cost` counts them.
_BYTES_PER_ELEMENT = 32
_OTHER_BYTES_PER_ELEMENT = {
    **dict.fromkeys(("ar", "ars", "arsm"), 48),
    **dict.fromkeys(("double_cv", "rodeo", "gumbel_rao"), 44),
    "muprop": 72,
    "corrected_reinmax": 120,
    "ram": 20,
    "go": 22,
    "unordered_set": 48,
}
# These list a window of counts for each variable.
_BYTES_PER_COUNT_ELEMENT = {"gumbel_softmax": 64, "sum_and_sample": 72, "go": 28}
# A number on its way to a reward is in the question, in its call, and in the call's body. A point
# also comes back as a gradient, which a JSON parser makes into a Python object.
_BYTES_PER_CHOICE, _BYTES_PER_VALUE, _BYTES_PER_POINT, _BYTES_PER_PARSED_NUMBER = 12, 28, 44, 112


def memory_of(estimate: Estimate, load: Workload, chunk_bytes: int) -> tuple[int, int, int]:
    """The working, held and row bytes of `Price`, for one pass over the problems."""
    policy, reward = estimate.policy, estimate.reward
    parameters, tensors = policy.layout.working_size, 3 if estimate.full_diagnostics else 1
    # A finished reply is copied to be stored or sent. By then the temporaries are gone, so they
    # count only where they take more.
    copies = (7 if estimate.full_diagnostics else 4) * policy.logits.nbytes
    held = (1 + tensors) * policy.logits.nbytes + copies
    if tables := reward.tables:
        held += sum(group.tables.nbytes + group.variables.nbytes for group in tables.groups)
    elif not isinstance(reward, Callback):
        # An ask is stored, and so is the reply to its tell.
        held += (1 + tensors) * policy.logits.nbytes
    block = min(policy.problems * (load.elements + parameters), BLOCK_ELEMENTS)
    # The share of a problem's rows that one chunk holds: see the engine's `choose_block`.
    share = min(1.0, max(load.replicate_elements, parameters) / max(1, load.row_elements))
    problem = _problem_bytes(estimate, load, share) + chunk_bytes
    working = block * BYTES_PER_BLOCK_ELEMENT + max(0, problem - copies)
    rows = 0 if isinstance(reward, Tables) else _row_bytes(estimate, load, share)
    return working, held, rows


def _problem_bytes(estimate: Estimate, load: Workload, share: float) -> int:
    name, layout, reward = estimate.estimator, estimate.policy.layout, estimate.reward
    if load.method == "closed_form":
        assert isinstance(reward, Tables)
        plain = reward.separable and layout.family.is_index
        per_logit = 0 if plain else _BYTES_PER_SPARSE_LOGIT
        return load.table_elements * _BYTES_PER_TABLE_ENTRY + layout.parameters * per_logit
    elements = share * load.row_elements
    if name == "unordered_set" and load.method == "sampling":
        # It looks at one variable's categories at a time.
        searched = layout.categories * (layout.variables > 1)
        elements = load.rows * (searched + layout.variables + SET_NODES)
        elements += layout.parameters // 2
    rate = _OTHER_BYTES_PER_ELEMENT.get(name, _BYTES_PER_ELEMENT)
    if layout.family.is_count:
        rate = _BYTES_PER_COUNT_ELEMENT.get(name, rate)
    elif not layout.family.is_choice:
        rate = max(rate, _BYTES_PER_ELEMENT)
    # Points read whole tables, in float64.
    entries = load.table_elements // load.rows if sends_points(estimate) else 0
    fixed = layout.working_size * _bytes_per_logit(name, layout, load)
    fixed += max(0, entries - 2 * layout.parameters) * _BYTES_PER_TABLE_ENTRY
    return int(fixed + elements * rate + share * load.rows * _BYTES_PER_ROW)


def _bytes_per_logit(name: str, layout: Layout, load: Workload) -> int:
    is_rloo = name == "rloo" or (name == "auto" and layout.variables == 1)
    if is_rloo and layout.family.has_category_axis and layout.categories > 2 * load.rows:
        return _BYTES_PER_SPARSE_LOGIT
    # The gradient of `auto`'s surrogate takes several more of a subset's tables.
    choices = layout.family.is_choice or (layout.family.is_subset and name == "rloo")
    return (
        _BYTES_PER_SQUARED_LOGIT if name in ("auto", "rloo") and not choices else _BYTES_PER_LOGIT
    )


def _row_bytes(estimate: Estimate, load: Workload, share: float) -> int:
    """An ask holds all its rows. A callback holds those of its open calls, and a chunk."""
    layout, reward, points = estimate.policy.layout, estimate.reward, sends_points(estimate)
    numbers = layout.parameters if points else layout.variables
    rate = _BYTES_PER_POINT if points else _BYTES_PER_VALUE
    rate = _BYTES_PER_CHOICE if layout.family.is_choice and not points else rate
    # A question also keeps, in float64, what the estimator computed to choose its rows.
    each = numbers * rate + _BYTES_PER_ROW + 8 * max(0, load.row_elements // load.rows - numbers)
    everything = estimate.policy.problems * load.rows * each
    if not isinstance(reward, Callback | BlackBox):
        return everything
    rows_in_a_chunk = max(share, BLOCK_ELEMENTS / load.row_elements) * load.rows
    if isinstance(reward, BlackBox):
        return min(everything, int(rows_in_a_chunk * each))
    parsed = points and reward.media_type == JSON
    fitting = max(1, MAX_CALL_BYTES // (numbers * (JSON_BYTES_PER_GRADIENT if parsed else 4)))
    call = min(reward.max_rows or DEFAULT_MAX_ROWS, fitting, everything // each)
    each += parsed * numbers * JSON_BYTES_PER_GRADIENT
    ahead = min(reward.concurrency * call * each, (5 if parsed else 4) * AHEAD_BYTES)
    waiting = min(estimate.policy.problems * load.rows * each, ahead + int(rows_in_a_chunk * each))
    return waiting + parsed * call * numbers * _BYTES_PER_PARSED_NUMBER
