"""The figure of an evaluation: the distribution of the scores, and examples."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pai_torch.io.images import read_image
from pai_torch.plotting.restoration import plot_image, plot_std

type ScoresByImage = Mapping[str, Mapping[str, float]]


def plot_scores(all_axes: Sequence[Axes], scores: ScoresByImage, interval_probability: float) -> None:
    """Draw histograms of PSNR, CRPS and coverage, and spread against error, on four axes.

    Args:
        scores: The scores of each image, as `evaluate_restoration` passes them to `on_scores`.
        interval_probability: The stated probability of the interval whose coverage the scores hold.
    """
    psnr_axes, crps_axes, coverage_axes, spread_axes = all_axes
    for axes, name, label in (
        (psnr_axes, "psnr", "PSNR (dB)"),
        (crps_axes, "crps", "CRPS (levels of 255)"),
        (coverage_axes, "interval_coverage", f"Coverage of the {interval_probability:.0%} interval"),
    ):
        axes.hist([row[name] for row in scores.values()], bins=20, range=(0, 1) if axes is coverage_axes else None)
        axes.set(xlabel=label, ylabel="Images")
        axes.locator_params(axis="y", integer=True)
    coverage_axes.axvline(interval_probability, color="black", linestyle="--")
    spread_axes.scatter([row["error"] for row in scores.values()], [row["spread"] for row in scores.values()], s=10)
    spread_axes.axline((0, 0), slope=1, color="black", linestyle="--", label="Calibrated")
    spread_axes.set(xlabel="Error (levels of 255)", ylabel="Spread")
    spread_axes.legend()


def build_evaluation_figure(scores: ScoresByImage, results_directory: Path, interval_probability: float) -> Figure:
    """Return `plot_scores` above the images with the highest, the median and the lowest PSNR.

    `results_directory` is the `per-image` subdirectory of the evaluation's output directory.
    """
    names = sorted(scores, key=lambda name: -scores[name]["psnr"])
    labels = {names[0]: "Best", names[-1]: "Worst"} | {names[len(names) // 2]: "Median"}
    figure = Figure(figsize=(11.5, 2.8 * (1 + len(labels))), layout="constrained")
    score_axes, *example_rows = figure.subplots(1 + len(labels), 4)
    plot_scores(score_axes, scores, interval_probability)
    for row, name in zip(example_rows, sorted(labels, key=names.index), strict=True):
        titles = {
            "original": f"{labels[name]}: original",
            "measurement": "Measurement",
            "restored": f"Restored, {scores[name]['psnr']:.1f} dB",
        }
        for axes, (stem, title) in zip(row, titles.items(), strict=False):
            plot_image(axes, read_image(results_directory / name / f"{stem}.png").pixels, title)
        plot_std(row[3], read_image(results_directory / name / "std.png").pixels)
    return figure
