"""`pai-torch train-prior`."""

__lazy_modules__ = [
    "pai_torch.diffusion.training",
    "pai_torch.diffusion.training.run",
    "pai_torch.plotting.files",
    "pai_torch.plotting.training",
]

from functools import partial
from pathlib import Path
from typing import Any

import click

from pai_torch.cli.image_files import report_skipped_files
from pai_torch.cli.options import COUNT, EXISTING_DIRECTORY, PATH, add_common_options, add_seed_option
from pai_torch.cli.summaries import describe_written_directory, print_summary
from pai_torch.diffusion.training import TrainingSettings, train_prior
from pai_torch.diffusion.training.run import FIGURE_NAME
from pai_torch.plotting.files import write_figure
from pai_torch.plotting.training import build_loss_figure


@click.command("train-prior", context_settings={"show_default": True})
@click.argument("image_directory", type=EXISTING_DIRECTORY)
@click.option("--output-directory", type=PATH, help="For the trained prior.  [default: models/<directory name>]")
@click.option("--prior", help="A diffusers DDPM to fine-tune: a Hub name or a directory.  [default: a new network]")
@click.option("--size", type=COUNT, help="A new network's image side, a multiple of 8.  [default: 32]")
@click.option("--num-base-channels", type=COUNT, help="A new network's width, a multiple of 8.  [default: 64]")
@click.option("--num-residual-blocks", type=COUNT, help="A new network's blocks at each resolution.  [default: 2]")
@click.option("--dropout", type=float, help="A new network's dropout probability.  [default: 0.1]")
@click.option("--num-steps", type=COUNT, default=10_000, help="Training steps.")
@click.option("--batch-size", type=COUNT, default=32, help="Images in one step, summed over the processes.")
@click.option("--learning-rate", type=float, help="The peak of the schedule.  [default: 2e-4, or 2e-5 with --prior]")
@click.option("--ema-decay", default=0.999, help="The decay of the weights' moving average, which is the result.")
@click.option("--min-crop-fraction", default=1.0, help="The smallest crop, as a fraction of an image's shorter side.")
@click.option("--flip/--no-flip", default=True, help="Mirror images horizontally at random.")
@click.option("--mixed-precision/--no-mixed-precision", default=True, help="Use 16 bits where they are native.")
@click.option("--checkpoint-seconds", default=120.0, help="The interval between checkpoints.")
@click.option(
    "--num-workers", type=click.IntRange(min=0), help="Data loading processes.  [default: 4 on CUDA, otherwise 0]"
)
@add_seed_option
@add_common_options
def run_prior_training(
    *,
    image_directory: Path,
    output_directory: Path | None,
    checkpoint_seconds: float,
    num_workers: int | None,
    device: str,
    plot: bool,
    print_json: bool,
    force: bool,
    **settings: Any,
) -> None:
    """Train or fine-tune a diffusion prior on images.

    The same command resumes an interrupted run, and --force starts again. To use several processes, run it under
    torchrun.
    """
    output_directory = output_directory or Path("models", image_directory.resolve().name)

    def draw_losses(losses: list[float]) -> None:
        write_figure(build_loss_figure(losses), output_directory / FIGURE_NAME)

    summary = train_prior(
        image_directory,
        output_directory,
        TrainingSettings(**settings),
        device=device,
        num_workers=num_workers,
        checkpoint_seconds=checkpoint_seconds,
        force=force,
        on_skipped_files=report_skipped_files,
        on_losses=draw_losses if plot else None,
    )
    if summary is not None:
        print_summary(summary, partial(_format_summary, plot=plot), as_json=print_json)


def _format_summary(summary: dict[str, Any], *, plot: bool) -> str:
    resumption = f", resumed after {summary['num_resumed_steps']:,}" if summary["num_resumed_steps"] else ""
    return (
        f"Trained {summary['num_parameters']:,} parameters for {summary['num_steps']:,} steps in {summary['dtype']}"
        f"{resumption}. Images: {summary['num_images']:,}. Skipped files: {len(summary['skipped_files']):,}.\n"
        f"Loss: {summary['initial_loss']:.4f} at the start, {summary['final_loss']:.4f} at the end.\n"
        f"{describe_written_directory(summary, FIGURE_NAME if plot else None)} Pass the directory as --prior."
    )
