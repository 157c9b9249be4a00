"""Hill climbing on a score that is cheap to work out for many samples at once."""

from collections.abc import Callable

import numpy as np

from gradmill_engine.search.candidates import Candidates
from gradmill_protocol.wire.tensors import Array

_CHANGES_TRIED, _LEAST_CHANGES_TRIED = 64, 10
# Changes that help one by one mostly help together, which saves rounds.
_CHANGES_KEPT = 4


def ascend(
    starts: Array, score: Callable[[Array], Array], candidates: Candidates, rounds: int
) -> Array:
    """For each of `starts`, the highest available sample that was met on a climb from it."""
    climbs, each = len(starts), np.arange(len(starts))
    tried = max(_CHANGES_TRIED // climbs, _LEAST_CHANGES_TRIED)
    present, best, highest = starts.copy(), starts.copy(), np.full(climbs, -np.inf)
    for _ in range(rounds):
        changed = candidates.changed(present, (tried - 1) * climbs, extra_changes=0)
        samples = np.concatenate([present, changed])
        scores = score(samples).reshape(tried, climbs)
        offered = np.where(candidates.allows(samples).reshape(tried, climbs), scores, -np.inf)
        samples = samples.reshape(tried, climbs, -1)
        better = offered.max(0) > highest
        best[better] = samples[offered.argmax(0), each][better]
        highest = np.maximum(highest, offered.max(0))
        if (scores <= scores[0]).all():
            break
        leaders = np.argsort(-scores, 0, kind="stable")[:_CHANGES_KEPT]
        # The best change comes last, in case two are to the same variable.
        for leader in leaders[::-1]:
            sample, helps = samples[leader, each], scores[leader, each] > scores[0]
            present = np.where((sample != samples[0]) & helps[:, None], sample, present)
    return best
