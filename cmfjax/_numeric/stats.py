"""Exact intervals and paired tests behind the gates. All intervals are two-sided 95%."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import special


def upper95(count: float, total: float) -> float:
    """Upper end of the Clopper-Pearson interval for `count` of `total`."""
    if count >= total:
        return 1.0
    return float(special.betaincinv(count + 1, total - count, 0.975))


def lower95(count: float, total: float) -> float:
    return 1.0 - upper95(total - count, total)


def proportion(count: int, total: int) -> dict[str, float]:
    return {
        "count": count,
        "n": total,
        "rate": count / total if total else math.nan,
        "lower95": lower95(count, total),
        "upper95": upper95(count, total),
    }


def mean_interval(values: Sequence[float] | np.ndarray) -> dict[str, float]:
    """Student's t interval of a mean; unbounded for fewer than two values."""
    samples = np.asarray(values, np.float64)
    mean, width = float(samples.mean()), math.inf
    if len(samples) > 1:
        quantile = special.stdtrit(len(samples) - 1, 0.975)
        width = float(quantile * samples.std(ddof=1) / math.sqrt(len(samples)))
    return {"n": len(samples), "mean": mean, "lower95": mean - width, "upper95": mean + width}
