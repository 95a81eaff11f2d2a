"""The images of a directory as a classifier's input, and the report of the files that a command skips."""

__lazy_modules__ = [
    "torch",
    "pai_torch.core.distributed",
    "pai_torch.io.image_directory",
    "pai_torch.io.image_transforms",
]

import math
from collections.abc import Sequence
from pathlib import Path

import click
import torch

from pai_torch.core.distributed import ProcessGroup
from pai_torch.core.errors import InputError
from pai_torch.io.image_directory import scan_image_directory
from pai_torch.io.image_transforms import convert_channels, resize_to_cover

_MAX_NUM_VALUES = 2**30
_MAX_NUM_LISTED_FILES = 10


def read_images(directory: Path, shape: Sequence[int]) -> tuple[list[str], torch.Tensor, list[str]]:
    """Return the relative paths, the images' central crops (image, *shape) in [0, 1], and notes on skipped files.

    In the paths, each byte that is not UTF-8 becomes U+FFFD, so that tables and saved models can hold them.
    """
    if (count := sum(path.is_file() for path in directory.rglob("*"))) * math.prod(shape) > _MAX_NUM_VALUES:
        raise InputError(f"{count:,} images of shape {tuple(shape)} exceed the limit of {_MAX_NUM_VALUES:,} values")
    images = scan_image_directory(
        directory,
        lambda pixels: convert_channels(resize_to_cover(pixels, shape[1:]), shape[0]).float(),
        ProcessGroup(torch.device("cpu")),
        output_directory=directory,
        compute_digests=False,
    )
    names = [click.format_filename(name) for name in images.values]
    return names, torch.stack(list(images.values.values())), _describe_skipped_files(images.skipped_files)


def report_skipped_files(causes: dict[str, str]) -> None:
    """Print the skipped files of a resumable run on standard error, before its long computation."""
    for line in _describe_skipped_files(causes):
        click.echo(line, err=True)
    if len(causes) > _MAX_NUM_LISTED_FILES:
        click.echo("summary.json will list all of them.", err=True)


def _describe_skipped_files(causes: dict[str, str]) -> list[str]:
    lines = [f"Skipped {click.format_filename(name)}: {cause}." for name, cause in causes.items()]
    if len(lines) > _MAX_NUM_LISTED_FILES:
        lines[_MAX_NUM_LISTED_FILES:] = [f"Skipped {len(causes):,} files in all."]
    return lines
