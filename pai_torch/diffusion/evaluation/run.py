"""A resumable evaluation, from a directory of images to per-image results and a summary."""

import csv
import functools
import json
import os
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from pai_torch.core.devices import create_generator
from pai_torch.core.distributed import join_process_group
from pai_torch.core.errors import InputError, NumericalError
from pai_torch.core.progress import track_progress
from pai_torch.core.seeding import derive_seed
from pai_torch.diffusion.evaluation.degradations import MIN_IMAGE_SIZE, Degradation, degrade_image
from pai_torch.diffusion.evaluation.scores import aggregate_scores, compute_scores
from pai_torch.diffusion.evaluation.settings import EvaluationSettings
from pai_torch.diffusion.priors.base import DiffusionPrior
from pai_torch.diffusion.priors.checkpoints import load_prior
from pai_torch.diffusion.priors.digest import compute_prior_digest
from pai_torch.diffusion.restoration import check_task, restore_image
from pai_torch.diffusion.tasks import build_task
from pai_torch.io.atomic import write_atomically
from pai_torch.io.digests import combine_digests
from pai_torch.io.image_directory import read_opaque_pixels, scan_image_directory
from pai_torch.io.image_transforms import convert_channels, resize_to_cover
from pai_torch.io.images import DecodedImage, write_image
from pai_torch.io.run_directory import RunDirectory, write_json

FIGURE_NAME = "evaluation.png"
RESULTS_DIRECTORY_NAME = "per-image"


def evaluate_restoration(
    image_directory: str | os.PathLike[str],
    output_directory: str | os.PathLike[str],
    settings: EvaluationSettings | None = None,
    *,
    device: str | torch.device = "auto",
    force: bool = False,
    on_skipped_files: Callable[[dict[str, str]], None] | None = None,
    on_scores: Callable[[dict[str, dict[str, float]]], None] | None = None,
) -> dict[str, Any] | None:
    """Degrade, restore and score each image, or resume an unfinished run in `output_directory`.

    Args:
        image_directory: Searched recursively. Files that cannot be used are skipped.
        output_directory: Receives summary.json, scores.csv, and the images and scores of each input in `per-image`.
        settings: Default: `EvaluationSettings()`.
        force: Whether to delete an earlier run, finished or not.
        on_skipped_files: Called before the first restoration, with the cause for each file that is not used.
        on_scores: Called after the last restoration, with the scores of each image by its relative path.

    Returns:
        The content of summary.json. Under torchrun, the main process alone gets it and the callbacks.
    """
    start_time, settings = perf_counter(), settings or EvaluationSettings()
    image_directory, output_directory = Path(image_directory), Path(output_directory)

    def check_image(pixels: Tensor) -> None:
        check_shape(len(pixels), settings.size or pixels.shape[1], settings.size or pixels.shape[2])

    # Whether a task can run does not depend on the pixel values, so one check serves all images of a shape.
    @functools.cache
    def check_shape(num_channels: int, height: int, width: int) -> None:
        if min(height, width) < MIN_IMAGE_SIZE:
            raise InputError(f"its size, {width}x{height}, is below {MIN_IMAGE_SIZE} pixels")
        degradation = _simulate_measurement(torch.zeros(num_channels, height, width), prior, settings, seed=0)
        task = build_task(DecodedImage(degradation.measurement), **degradation.options, noise_std=settings.noise_std)
        check_task(task, prior, **_get_sampler_options(settings))

    with join_process_group(device) as group:
        run = RunDirectory(output_directory, (RESULTS_DIRECTORY_NAME, "scores.csv", FIGURE_NAME), group, force)
        # Each device type has its own random number generator, so its samples differ.
        identity = asdict(settings) | {"device": group.device.type}
        run.prepare(identity, [image_directory, Path(settings.prior).expanduser()])
        prior = load_prior(settings.prior, device=group.device)
        scan = scan_image_directory(image_directory, check_image, group, output_directory=output_directory)
        image_digest = combine_digests([*scan.digests, *scan.digests.values()])
        run.start(identity | {"prior_digest": compute_prior_digest(settings.prior), "image_digest": image_digest})
        if on_skipped_files and group.is_main:
            on_skipped_files(scan.skipped_files)

        paths = {name: output_directory / RESULTS_DIRECTORY_NAME / name / "scores.json" for name in scan.digests}
        pending_names = [name for name, path in paths.items() if not path.exists()]
        # No process writes a result until all have the same list.
        group.wait_for_all()
        own_names = pending_names[group.rank :: group.size]
        with track_progress("Evaluating", len(own_names), enabled=group.is_main) as advance:
            for name in own_names:
                seed = derive_seed(settings.seed, scan.digests[name])
                pixels = read_opaque_pixels(image_directory / name)
                try:
                    scores, images = evaluate_image(pixels, prior, settings, seed)
                except (InputError, NumericalError) as error:
                    raise type(error)(f"{image_directory / name}: {error}") from error
                for stem, image in images.items():
                    write_image(image, paths[name].with_name(f"{stem}.png"))
                write_json(paths[name], scores)
                advance(1)
        group.wait_for_all()
    if not group.is_main:
        return None

    rows = {name: json.loads(path.read_bytes()) for name, path in paths.items()}
    _write_table(output_directory / "scores.csv", [{"image": name, **scores} for name, scores in rows.items()])
    if on_scores:
        on_scores(rows)
    summary = identity | {
        "image_directory": str(image_directory),
        "output_directory": str(output_directory),
        "num_images": len(rows),
        **aggregate_scores(list(rows.values())),
        "interval_probability": settings.interval_probability,
        "num_resumed_images": len(rows) - len(pending_names),
        "num_processes": group.size,
        "seconds": round(perf_counter() - start_time, 2),
        "skipped_files": scan.skipped_files,
    }
    run.finish(summary)
    return summary


def evaluate_image(
    pixels: Tensor, prior: DiffusionPrior, settings: EvaluationSettings, seed: int
) -> tuple[dict[str, float], dict[str, DecodedImage]]:
    """Return the scores of one image, and its "original", "measurement", "restored" and "std" images.

    `prior` and `seed` are used in place of those in `settings`.
    """
    degradation = _simulate_measurement(pixels, prior, settings, seed)
    measurement = DecodedImage(degradation.measurement)
    restoration = restore_image(
        measurement,
        prior=prior,
        **degradation.options,
        noise_std=settings.noise_std,
        **_get_sampler_options(settings),
        seed=seed,
        show_progress=False,
    )
    images = {
        "original": DecodedImage(degradation.truth),
        "measurement": measurement,
        "restored": DecodedImage(restoration.estimate),
        "std": DecodedImage(restoration.samples.var(0).mean(0, keepdim=True).sqrt(), bit_depth=16),
    }
    return compute_scores(degradation, restoration.estimate, restoration.samples, settings.interval_probability), images


def _simulate_measurement(
    pixels: Tensor, prior: DiffusionPrior, settings: EvaluationSettings, seed: int
) -> Degradation:
    if settings.size is not None:
        pixels = resize_to_cover(pixels, (settings.size, settings.size))
    pixels = convert_channels(pixels, min(len(pixels), prior.shape[0]))
    generator = create_generator(derive_seed(seed, "measurement"), torch.device("cpu"))
    return degrade_image(pixels, settings.task, settings.noise_std, generator)


def _get_sampler_options(settings: EvaluationSettings) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in ("variant", "num_samples", "num_particles", "num_steps")}


def _write_table(path: Path, rows: list[dict[str, Any]]) -> None:
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", newline="", encoding="utf-8", errors="surrogateescape") as file,
    ):
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
