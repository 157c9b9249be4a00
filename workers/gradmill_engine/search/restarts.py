"""When a search has stopped improving, it starts afresh somewhere else.

Nothing is kept between suggestions: where the present attempt began is read off the rows.
"""

import numpy as np

from gradmill_protocol.studies.rows import StudyRows

_LEAST_PATIENCE = 100
# Suggestions without a better reward, for each row that differs from the best in one variable.
_PATIENCE_PER_NEIGHBOUR = 4
# A lucky draw hides real progress for a long time.
_NOISY_PATIENCE = 8
_ORDERED_NEIGHBOURS = 8


def attempt_start(rows: StudyRows) -> int:
    """The first row of the present attempt. Only suggested rows use up patience: a log of rows
    that were chosen in another way says nothing about being stuck."""
    definition = rows.definition
    others = np.array(definition.sizes) - 1
    neighbours = np.where(definition.ordered, np.minimum(others, _ORDERED_NEIGHBOURS), others).sum()
    patience = max(_LEAST_PATIENCE, _PATIENCE_PER_NEIGHBOUR * int(neighbours))
    patience *= 1 if definition.deterministic else _NOISY_PATIENCE
    spent, rewards = np.cumsum(rows.suggested), np.nan_to_num(rows.rewards, nan=-np.inf)
    start = 0
    leader = 0
    while leader < len(rows):
        end = int(np.searchsorted(spent, spent[leader] + patience)) + 1
        best = leader + int(rewards[leader:end].argmax())
        if best > leader:
            leader = best
        elif end > len(rows):
            break
        else:
            start = leader = end
    return start
