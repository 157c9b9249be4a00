"""Statistical checks, in standard errors."""

import numpy as np

# The whole suite compares some 50,000 entries; at 5.5 standard errors a correct suite fails about
# once in 500 choices of seed.
LIMIT = 5.5
ROUNDING = 1e-9


def standard_errors_off(estimates, truth):
    """How far the mean of independent estimates lies from the truth, at the worst entry."""
    error = np.abs(estimates.mean(0) - truth)
    standard_error = estimates.std(0, ddof=1) / np.sqrt(len(estimates))
    return float(np.max(error / (standard_error + ROUNDING / LIMIT)))


def assert_unbiased(estimates, truth):
    off = standard_errors_off(estimates, truth)
    assert off < LIMIT, f"the mean is {off:.1f} standard errors from the truth"


def variance_ratio(reply):
    """The mean reported variance of a batch of repeats, over their true variance."""
    reported = reply["diagnostics"]["variance"]
    return np.nanmean(reported) / reply["gradient"].var(0, ddof=1).sum()
