"""A resumable training run, from a directory of images to a prior's directory."""

import os
import statistics
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from torch.utils.data import DataLoader

from pai_torch.core.distributed import ProcessGroup, join_process_group
from pai_torch.core.errors import InputError
from pai_torch.core.progress import track_progress
from pai_torch.core.validation import check_count, check_nonnegative
from pai_torch.diffusion.priors.checkpoints import get_image_shape, load_unet
from pai_torch.diffusion.priors.digest import compute_prior_digest
from pai_torch.diffusion.training.dataset import TrainingExamples, open_image_cache
from pai_torch.diffusion.training.moment_estimation import estimate_moments
from pai_torch.diffusion.training.network import PRIOR_ENTRY_NAMES, build_unet, save_prior
from pai_torch.diffusion.training.settings import TrainingSettings
from pai_torch.diffusion.training.trainer import Trainer
from pai_torch.io.digests import combine_digests
from pai_torch.io.image_directory import scan_image_directory
from pai_torch.io.run_directory import RunDirectory

FIGURE_NAME = "loss.png"
_CHECKPOINT_NAME = "checkpoint.safetensors"
# Crops from which the moments are estimated: one for each image, within this range.
_MIN_NUM_MOMENT_EXAMPLES, _MAX_NUM_MOMENT_EXAMPLES = 256, 4096


def train_prior(
    image_directory: str | os.PathLike[str],
    output_directory: str | os.PathLike[str],
    settings: TrainingSettings | None = None,
    *,
    device: str | torch.device = "auto",
    num_workers: int | None = None,
    checkpoint_seconds: float = 120,
    force: bool = False,
    on_skipped_files: Callable[[dict[str, str]], None] | None = None,
    on_losses: Callable[[list[float]], None] | None = None,
) -> dict[str, Any] | None:
    """Train a prior that `load_prior(output_directory)` loads, or resume an unfinished run there.

    Args:
        image_directory: Searched recursively. Files that cannot be used are skipped.
        output_directory: Receives the prior in the diffusers layout and summary.json, and a checkpoint until then.
        settings: Default: `TrainingSettings()`.
        num_workers: Data loading processes for each training process. Default: 4 on CUDA, and otherwise 0. On Windows
            and macOS they import the calling script, which then needs an `if __name__ == "__main__"` guard.
        checkpoint_seconds: The interval between checkpoints.
        force: Whether to delete an earlier run, finished or not.
        on_skipped_files: Called before training, with the cause for each file that is not used.
        on_losses: Called after training, with the loss of each step.

    Returns:
        The content of summary.json. Under torchrun, the main process alone gets it and the callbacks.
    """
    start_time, settings = perf_counter(), (settings or TrainingSettings()).fill_defaults()
    image_directory, output_directory = Path(image_directory), Path(output_directory)
    check_count(num_workers or 0, "num_workers", minimum=0)
    check_nonnegative(checkpoint_seconds, "checkpoint_seconds")
    with join_process_group(device) as group:
        check_count(settings.batch_size, f"batch_size for {group.size} processes", minimum=group.size)
        run = RunDirectory(output_directory, (_CHECKPOINT_NAME, *PRIOR_ENTRY_NAMES, FIGURE_NAME), group, force)
        identity = asdict(settings)
        run.prepare(identity, [image_directory, *([Path(settings.prior).expanduser()] if settings.prior else [])])
        if settings.prior is not None:
            if Path(settings.prior).expanduser().is_file():
                raise InputError(
                    f"prior {settings.prior} is a file; fine-tuning needs a diffusers directory or Hub name"
                )
            unet, scheduler, _ = load_unet(settings.prior)
            identity["prior_digest"] = compute_prior_digest(settings.prior)
            if unet.config.in_channels not in (1, 3):
                raise InputError(f"prior {settings.prior} has {unet.config.in_channels} channels, expected 1 or 3")
        size = (settings.size, settings.size) if settings.size else get_image_shape(unet)[1:]

        with open_image_cache(output_directory, [length / settings.min_crop_fraction for length in size]) as cache:
            scan = scan_image_directory(image_directory, cache, group, output_directory=output_directory)
            run.start(identity | {"image_digest": combine_digests(scan.digests.values())})
            if on_skipped_files and group.is_main:
                on_skipped_files(scan.skipped_files)
            images = list(scan.values.values())
            if settings.prior is None:
                unet, scheduler = build_unet(settings, max(image.shape[0] for image in images))
            examples = TrainingExamples(images, get_image_shape(unet), len(scheduler), settings)
            trainer, checkpoint_path = Trainer(unet, scheduler, settings, group), output_directory / _CHECKPOINT_NAME
            if checkpoint_path.exists():
                trainer.load_checkpoint(checkpoint_path)
            num_resumed_steps = len(trainer.losses)
            _run_steps(trainer, examples, group, num_workers, checkpoint_path, checkpoint_seconds)
            num_examples = min(max(len(images), _MIN_NUM_MOMENT_EXAMPLES), _MAX_NUM_MOMENT_EXAMPLES)
            if group.is_main:
                crops = (examples[index][0] for index in range(num_examples))
                moments = estimate_moments(crops, min(len(images), num_examples))
            # The main process reads the cache files of all processes.
            group.wait_for_all()
    if not group.is_main:
        return None

    ema_unet = trainer.ema_unet.to("cpu", memory_format=torch.contiguous_format)
    save_prior(output_directory, ema_unet, scheduler, *moments)
    if on_losses:
        on_losses(trainer.losses)
    window_size = max(1, min(100, settings.num_steps // 10))
    summary = asdict(settings) | {
        "image_directory": str(image_directory),
        "output_directory": str(output_directory),
        "num_images": len(images),
        "shape": list(examples.shape),
        "num_parameters": ema_unet.num_parameters(),
        "initial_loss": statistics.fmean(trainer.losses[:window_size]),
        "final_loss": statistics.fmean(trainer.losses[-window_size:]),
        "num_resumed_steps": num_resumed_steps,
        "num_processes": group.size,
        "device": group.device.type,
        "dtype": str(trainer.dtype).removeprefix("torch."),
        "seconds": round(perf_counter() - start_time, 2),
        "skipped_files": scan.skipped_files,
    }
    run.finish(summary)
    checkpoint_path.unlink()
    return summary


def _run_steps(
    trainer: Trainer,
    examples: TrainingExamples,
    group: ProcessGroup,
    num_workers: int | None,
    checkpoint_path: Path,
    checkpoint_seconds: float,
) -> None:
    batch_size, num_steps = examples.settings.batch_size, examples.settings.num_steps
    steps, is_cuda = range(len(trainer.losses), num_steps), group.device.type == "cuda"
    num_workers = 4 * is_cuda if num_workers is None else num_workers
    loader = DataLoader(
        examples,
        batch_sampler=(
            [*range(step * batch_size, (step + 1) * batch_size)][group.rank :: group.size] for step in steps
        ),
        num_workers=num_workers,
        # Python's default, forkserver, would run a script with no main guard again in each worker.
        multiprocessing_context="fork" if num_workers and sys.platform == "linux" else None,
        pin_memory=is_cuda,
        # Without its own generator, the loader draws a seed from the global one.
        generator=torch.Generator(),
    )
    checkpoint_time = perf_counter()
    with track_progress("Training", len(steps), enabled=group.is_main) as advance:
        for batch in loader:
            try:
                trainer.run_step(*batch)
            except torch.OutOfMemoryError as error:
                raise InputError(f"batch_size={batch_size} exceeds the memory of {group.device}; lower it") from error
            is_due = len(trainer.losses) == num_steps or perf_counter() - checkpoint_time >= checkpoint_seconds
            if is_due and group.is_main:
                trainer.save_checkpoint(checkpoint_path)
                checkpoint_time = perf_counter()
            advance(1)
