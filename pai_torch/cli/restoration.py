"""What the restoration commands share: the call of `restore_image`, and the summary."""

__lazy_modules__ = [
    "pai_torch.diffusion",
    "pai_torch.diffusion.evaluation.scores",
    "pai_torch.diffusion.restoration",
    "pai_torch.diffusion.tasks",
    "pai_torch.io.images",
    "pai_torch.plotting.restoration",
]

import math
import time
from collections import Counter
from datetime import timedelta
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any

import click

from pai_torch.cli.restoration_outputs import FIGURE_NAME, RestorationOutputs
from pai_torch.cli.summaries import describe_written_directory, print_summary
from pai_torch.core.errors import InputError
from pai_torch.diffusion import DiffusionPrior, Restoration, load_prior, restore_image
from pai_torch.diffusion.evaluation.scores import MAX_PSNR
from pai_torch.diffusion.restoration import check_task
from pai_torch.diffusion.tasks import RestorationTask, build_task
from pai_torch.io.images import read_image
from pai_torch.plotting.restoration import compute_pixel_std


def run_restoration(
    command_name: str,
    *,
    images: tuple[Path, ...],
    more_images: tuple[Path, ...],
    output_directory: Path | None,
    plot: bool,
    print_json: bool,
    force: bool,
    **options: Any,
) -> None:
    """`options` are the arguments of `restore_image`."""
    images += more_images
    prior = options["prior"]
    input_paths = [*images, *(Path(options[name]) for name in ("mask", "blur_kernel") if options.get(name))]
    jobs = _assign_output_directories(command_name, images, output_directory)
    for outputs in jobs:
        outputs.check(input_paths, force=force)
    if len(images) > 1:
        prior = load_prior(prior, device=options["device"])
        _check_images(images, prior, options)

    def announce_task(task: RestorationTask, expected_seconds: float | None) -> None:
        if task.truth is not None:
            message = "No --mask and no transparent pixels: hiding a central box to restore it, as the paper does."
            click.echo(message, err=print_json)
        if expected_seconds is not None:
            scope = " for restored.png" if options["num_samples"] is None else ""
            click.echo(f"Expected time{scope}: {timedelta(seconds=round(expected_seconds))}.", err=print_json)

    for outputs, image in jobs.items():
        start_time = time.perf_counter()
        arguments: dict[str, Any] = options | {"prior": prior}
        restoration = restore_image(image, **arguments, on_start=announce_task, on_estimate=outputs.write_estimate)
        metadata = {
            "command": command_name,
            "image": image,
            **options,
            **_summarize(restoration),
            "output_directory": outputs.directory,
            "seconds": round(time.perf_counter() - start_time, 2),
        }
        outputs.write_remaining(restoration, metadata, plot=plot)
        format_text = partial(_format_summary, has_default_num_samples=options["num_samples"] is None, plot=plot)
        print_summary(metadata, format_text, as_json=print_json)
        del restoration


def _check_images(images: tuple[Path, ...], prior: DiffusionPrior, options: dict[str, Any]) -> None:
    """Raise InputError, with the path of the image, if `restore_image` would refuse one of `images`."""
    task_options = {name: value for name, value in options.items() if name in signature(build_task).parameters}
    sampler_options = {name: options[name] for name in ("variant", "num_samples", "num_particles", "num_steps")}
    for path in images:
        image = read_image(path)
        try:
            check_task(build_task(image, **task_options), prior, **sampler_options)
        except InputError as error:
            raise InputError(f"{path}: {error}") from error


def _assign_output_directories(
    command_name: str, images: tuple[Path, ...], output_directory: Path | None
) -> dict[RestorationOutputs, Path]:
    # Many file systems ignore letter case.
    ((stem, count),) = Counter(image.stem.casefold() for image in images).most_common(1)
    if count > 1:
        raise InputError(
            f"{count} images are named {stem} and would share an output directory; restore them separately"
        )
    if output_directory is None:
        return {RestorationOutputs(Path("outputs", f"{image.stem}-{command_name}")): image for image in images}
    return {RestorationOutputs(output_directory / (image.stem if len(images) > 1 else "")): image for image in images}


def _summarize(restoration: Restoration) -> dict[str, Any]:
    hole, psnr = restoration.task.hole, restoration.psnr
    summary: dict[str, Any] = {
        "noise_std": restoration.task.noise_std,
        "num_samples": len(restoration.samples),
        "num_particles": restoration.num_particles,
        "num_steps": restoration.num_steps,
        "num_denoiser_evaluations": restoration.num_denoiser_evaluations,
        "device": restoration.device,
        "masked_fraction": None if hole is None else int(hole.count_nonzero()) / hole.numel(),
        "psnr": None if psnr is None else min(psnr, MAX_PSNR),
        "mean_std": None,
        "max_std": None,
    }
    if restoration.std is not None:
        std = compute_pixel_std(restoration.std)
        summary |= {"mean_std": float((std if hole is None else std[hole]).mean()), "max_std": float(std.max())}
    return summary


def _format_percentage(fraction: float) -> str:
    """Use enough decimal places for two significant digits of both `fraction` and 1 − `fraction`."""
    num_decimals = max(1, -1 - math.floor(math.log10(min(fraction, 1 - fraction))))
    return f"{fraction:.{num_decimals}%}"


def _format_summary(metadata: dict[str, Any], *, has_default_num_samples: bool, plot: bool) -> str:
    lines = []
    if metadata["masked_fraction"] is not None:
        lines.append(f"Filled {_format_percentage(metadata['masked_fraction'])} of the pixels.")
    if metadata["psnr"] is not None:
        lines.append(f"PSNR against the input: {metadata['psnr']:.2f} dB.")
    if metadata["mean_std"] is not None:
        lines.append(
            f"Standard deviation of the restored pixels over {metadata['num_samples']} samples, in levels of 255: "
            f"mean {255 * metadata['mean_std']:.1f}, maximum {255 * metadata['max_std']:.1f}."
        )
    elif has_default_num_samples:
        lines.append("Samples would take over five minutes, so there is no uncertainty map: --num-samples 4 draws one.")
    lines.append(describe_written_directory(metadata, FIGURE_NAME if plot else None))
    return "\n".join(lines)
