"""The output directory of a restoration command."""

__lazy_modules__ = [
    "pai_torch.diffusion",
    "pai_torch.io.images",
    "pai_torch.io.run_directory",
    "pai_torch.plotting.files",
    "pai_torch.plotting.restoration",
]

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pai_torch.cli.outputs import check_output_files
from pai_torch.cli.summaries import convert_to_json_value
from pai_torch.diffusion import Restoration
from pai_torch.io.images import DecodedImage, write_image
from pai_torch.io.run_directory import write_json
from pai_torch.plotting.files import write_figure
from pai_torch.plotting.restoration import build_comparison_figure, compute_pixel_std

FIGURE_NAME = "comparison.png"
_FILE_NAMES = ("restored.png", "mean.png", "std.png", FIGURE_NAME, "metadata.json")


@dataclass(frozen=True)
class RestorationOutputs:
    directory: Path

    def check(self, input_paths: list[Path], *, force: bool) -> None:
        """Raise InputError if writing would fail, replace an input, or replace earlier output without `force`."""
        check_output_files(self._list_paths(), input_paths, force=force)

    def write_estimate(self, image: DecodedImage) -> None:
        """Write restored.png, and remove an earlier run's other files, which no longer describe it."""
        estimate_path = self.directory / "restored.png"
        write_image(image, estimate_path)
        for path in self._list_paths():
            if path != estimate_path:
                path.unlink(missing_ok=True)

    def write_remaining(self, restoration: Restoration, metadata: dict[str, Any], *, plot: bool) -> None:
        build_image = restoration.task.build_image
        for index, sample in enumerate(restoration.samples):
            write_image(build_image(sample), self._get_sample_path(index))
        if restoration.mean is not None:
            write_image(build_image(restoration.mean), self.directory / "mean.png")
        if restoration.std is not None:
            std = compute_pixel_std(restoration.std)[None]
            write_image(DecodedImage(std / std.max().clamp(min=1e-12), bit_depth=16), self.directory / "std.png")
        if plot:
            write_figure(build_comparison_figure(restoration), self.directory / FIGURE_NAME)
        write_json(self.directory / "metadata.json", convert_to_json_value(metadata))

    def _get_sample_path(self, index: int) -> Path:
        return self.directory / "samples" / f"sample_{index + 1:03}.png"

    def _list_paths(self) -> list[Path]:
        """Return the files that any run may write, and all samples of an earlier run."""
        sample_paths = {self._get_sample_path(0), *self.directory.glob("samples/sample_[0-9]*.png")}
        return [*(self.directory / name for name in _FILE_NAMES), *sorted(sample_paths)]
