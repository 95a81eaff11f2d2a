"""The scores of one restored image, and their aggregation over images."""

import math
import statistics
from collections.abc import Sequence

from torch import Tensor

from pai_torch.core.metrics import (
    compute_crps,
    compute_interval_coverage,
    compute_psnr,
    compute_spread_and_error,
    compute_ssim,
)
from pai_torch.diffusion.evaluation.degradations import Degradation

# An exact estimate has an infinite PSNR, which has no mean and no JSON form.
MAX_PSNR = 100.0


def compute_scores(
    degradation: Degradation, estimate: Tensor, samples: Tensor, interval_probability: float
) -> dict[str, float]:
    """Return the scores over all pixels. crps, spread and error are in levels of 255."""
    truth, hole = degradation.truth, degradation.hole
    spread, error = compute_spread_and_error(samples, truth)
    scores = {
        "psnr": min(compute_psnr(estimate, truth), MAX_PSNR),
        "ssim": compute_ssim(estimate, truth),
        "crps": 255 * float(compute_crps(samples, truth).mean()),
        "interval_coverage": float(compute_interval_coverage(samples, truth, interval_probability).mean()),
        "spread": 255 * spread,
        "error": 255 * error,
    }
    if hole is not None:
        scores["hole_psnr"] = min(compute_psnr(estimate[:, hole], truth[:, hole]), MAX_PSNR)
    return scores


def aggregate_scores(rows: Sequence[dict[str, float]]) -> dict[str, float | None]:
    """Return each score's mean over the images with its standard error, and the pooled spread/error."""
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    spread, error = math.hypot(*columns.pop("spread")), math.hypot(*columns.pop("error"))
    summary: dict[str, float | None] = {}
    for name, values in columns.items():
        summary[name] = statistics.fmean(values)
        summary[f"{name}_standard_error"] = statistics.stdev(values) / len(rows) ** 0.5 if len(rows) > 1 else None
    return summary | {"spread_error_ratio": spread / error if error else None}
