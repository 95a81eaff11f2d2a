"""The output directory of a restoration command."""

import os
from dataclasses import dataclass
from pathlib import Path

from pai_torch.core.errors import InputError
from pai_torch.diffusion import Restoration
from pai_torch.io.atomic import write_atomically
from pai_torch.io.images import DecodedImage, write_image
from pai_torch.plotting.files import write_figure
from pai_torch.plotting.restoration import build_comparison_figure, compute_pixel_std

_PATTERNS = ("restored.png", "mean.png", "std.png", "comparison.png", "metadata.json", "samples/sample_[0-9]*.png")


@dataclass(frozen=True)
class RestorationOutputs:
    directory: Path

    def check(self, input_paths: list[Path], *, force: bool) -> None:
        """Raise InputError if writing would fail, replace an input, or replace earlier output without `force`."""
        samples_directory = self.directory.absolute() / "samples"
        ancestor = next(path for path in (samples_directory, *samples_directory.parents) if os.path.lexists(path))
        if not (ancestor.is_dir() and os.access(ancestor, os.W_OK | os.X_OK)):
            raise InputError(f"cannot write to {self.directory}: {ancestor} is not a writable directory")
        existing_paths = self._find_existing_paths()
        for path in existing_paths:
            if path.is_dir():
                raise InputError(f"{path} is a directory; choose another --output-directory")
            if path.exists() and any(source.exists() and path.samefile(source) for source in input_paths):
                raise InputError(f"the output would replace the input {path}; choose another --output-directory")
        if existing_paths and not force:
            raise InputError(f"{existing_paths[0]} exists; pass --force to replace it, or another --output-directory")

    def write_estimate(self, image: DecodedImage) -> None:
        """Write restored.png, and remove an earlier run's other files, which no longer describe it."""
        estimate_path = self.directory / "restored.png"
        write_image(image, estimate_path)
        for path in self._find_existing_paths():
            if path != estimate_path:
                path.unlink()

    def write_remaining(self, restoration: Restoration, metadata_text: str) -> None:
        build_image = restoration.task.build_image
        for index, sample in enumerate(restoration.samples):
            write_image(build_image(sample), self.directory / "samples" / f"sample_{index + 1:03}.png")
        if restoration.mean is not None:
            write_image(build_image(restoration.mean), self.directory / "mean.png")
        if restoration.std is not None:
            std = compute_pixel_std(restoration.std)[None]
            write_image(DecodedImage(std / std.max().clamp(min=1e-12), bit_depth=16), self.directory / "std.png")
        write_figure(build_comparison_figure(restoration), self.directory / "comparison.png")
        with write_atomically(self.directory / "metadata.json") as path:
            path.write_text(metadata_text + "\n", encoding="utf-8")

    def _find_existing_paths(self) -> list[Path]:
        return [path for pattern in _PATTERNS for path in sorted(self.directory.glob(pattern))]
