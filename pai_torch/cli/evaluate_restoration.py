"""`pai-torch evaluate-restoration`."""

__lazy_modules__ = [
    "pai_torch.diffusion.evaluation",
    "pai_torch.diffusion.evaluation.run",
    "pai_torch.plotting.evaluation",
    "pai_torch.plotting.files",
]

from functools import partial
from pathlib import Path
from typing import Any

import click

from pai_torch.cli.image_files import report_skipped_files
from pai_torch.cli.options import COUNT, EXISTING_DIRECTORY, PATH, add_common_options, add_seed_option
from pai_torch.cli.restoration_options import add_sampler_options
from pai_torch.cli.summaries import describe_written_directory, print_summary
from pai_torch.diffusion.evaluation import EvaluationSettings, evaluate_restoration
from pai_torch.diffusion.evaluation.run import FIGURE_NAME, RESULTS_DIRECTORY_NAME
from pai_torch.plotting.evaluation import build_evaluation_figure
from pai_torch.plotting.files import write_figure


@click.command("evaluate-restoration", context_settings={"show_default": True})
@click.argument("image_directory", type=EXISTING_DIRECTORY)
@click.option(
    "--task",
    type=click.Choice(["box", "random", "sr4", "gaussian-blur", "motion-blur"], case_sensitive=False),
    default="box",
    help="The degradation.",
)
@click.option(
    "--output-directory", type=PATH, help="For the scores and the images.  [default: outputs/<directory name>-<task>]"
)
@click.option(
    "--size", type=COUNT, help="Crop and resize each image to a square of this side.  [default: its own size]"
)
@add_sampler_options
@click.option("--num-samples", type=click.IntRange(min=2), default=8, help="Posterior samples of each image.")
@click.option("--noise-std", default=0.025, help="The simulated noise on the 0-1 scale.")
@add_seed_option
@add_common_options
def run_evaluation(
    *,
    image_directory: Path,
    output_directory: Path | None,
    device: str,
    plot: bool,
    print_json: bool,
    force: bool,
    **options: Any,
) -> None:
    """Degrade, restore and score a directory of images.

    The same command resumes an interrupted run, and --force starts again. To use several processes, run it under
    torchrun.
    """
    settings = EvaluationSettings(**options)
    output_directory = output_directory or Path("outputs", f"{image_directory.resolve().name}-{settings.task}")

    def draw_scores(scores: dict[str, dict[str, float]]) -> None:
        results_directory = output_directory / RESULTS_DIRECTORY_NAME
        figure = build_evaluation_figure(scores, results_directory, settings.interval_probability)
        write_figure(figure, output_directory / FIGURE_NAME)

    summary = evaluate_restoration(
        image_directory,
        output_directory,
        settings,
        device=device,
        force=force,
        on_skipped_files=report_skipped_files,
        on_scores=draw_scores if plot else None,
    )
    if summary is not None:
        print_summary(summary, partial(_format_summary, plot=plot), as_json=print_json)


def _format_summary(summary: dict[str, Any], *, plot: bool) -> str:
    def format_score(name: str, number_format: str) -> str:
        values = summary[name], summary.get(f"{name}_standard_error")
        return " ± ".join(format(value, number_format) for value in values if value is not None) or "undefined"

    resumption = (
        f", {summary['num_resumed_images']:,} from the interrupted run" if summary["num_resumed_images"] else ""
    )
    hole = f" ({format_score('hole_psnr', '.2f')} dB in the hole)" if "hole_psnr" in summary else ""
    return (
        f"Task: {summary['task']}. Images: {summary['num_images']:,}{resumption}. "
        f"Skipped files: {len(summary['skipped_files']):,}.\n"
        f"Estimate: PSNR {format_score('psnr', '.2f')} dB{hole}, SSIM {format_score('ssim', '.3f')}.\n"
        f"Samples: CRPS {format_score('crps', '.2f')} levels of 255, "
        f"spread/error {format_score('spread_error_ratio', '.2f')}, "
        f"coverage of the {summary['interval_probability']:.1%} interval {format_score('interval_coverage', '.1%')}.\n"
        + describe_written_directory(summary, FIGURE_NAME if plot else None)
    )
