"""Find and decode the images under a directory, one at a time in each process."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from pai_torch.core.distributed import ProcessGroup
from pai_torch.core.errors import InputError
from pai_torch.core.progress import track_progress
from pai_torch.io.digests import compute_file_digest
from pai_torch.io.images import read_image


@dataclass(frozen=True)
class ImageDirectory[T]:
    """Each key is a path relative to the directory, and the keys are sorted.

    Attributes:
        values: The result of `process_pixels` for each usable image.
        digests: The digest of each usable image's file. It is empty without `compute_digests`.
        skipped_files: The cause for each other file.
    """

    values: dict[str, T]
    digests: dict[str, str]
    skipped_files: dict[str, str]


def read_opaque_pixels(path: Path) -> Tensor:
    """Return the pixels of an image file, composited on white if it has an alpha channel."""
    image = read_image(path)
    return image.pixels if image.alpha is None else image.pixels * image.alpha + (1 - image.alpha)


def scan_image_directory[T](
    directory: Path,
    process_pixels: Callable[[Tensor], T],
    group: ProcessGroup,
    *,
    output_directory: Path,
    compute_digests: bool = True,
) -> ImageDirectory[T]:
    """Call `process_pixels` on each image outside `output_directory`. An InputError from it skips the image.

    The processes of `group` divide the files, and each returns the result for all of them.
    """
    names, skipped_files = _list_files(directory, output_directory.resolve())
    values, digests = {}, {}
    own_names = names[group.rank :: group.size]
    with track_progress("Reading images", len(own_names), enabled=group.is_main) as advance:
        for name in own_names:
            path = directory / name
            try:
                values[name] = process_pixels(read_opaque_pixels(path))
                if compute_digests:
                    digests[name] = compute_file_digest(path)
            except InputError as error:
                skipped_files[name] = str(error).removeprefix(f"Cannot read {path}: ").removesuffix(".")
            advance(1)
    images = ImageDirectory(
        _merge_dicts(values, group), _merge_dicts(digests, group), _merge_dicts(skipped_files, group)
    )
    if not images.values:
        detail = next((f"; {name}: {cause}" for name, cause in reversed(images.skipped_files.items())), "")
        raise InputError(f"{directory} has no usable image{detail}")
    return images


def _merge_dicts[T](own_values: dict[str, T], group: ProcessGroup) -> dict[str, T]:
    merged = {name: value for values in group.gather_values(own_values) for name, value in values.items()}
    return dict(sorted(merged.items()))


def _is_output_directory(directory: Path) -> bool:
    """Return whether a restoration command or a `RunDirectory` wrote `directory`."""
    try:
        if all((directory / name).is_file() for name in ("restored.png", "metadata.json")):
            return True
        settings = json.loads((directory / "settings.json").read_bytes())
    except (OSError, ValueError):
        return False
    return isinstance(settings, dict) and {"format_version", "image_digest"} <= settings.keys()


def _list_files(directory: Path, excluded_directory: Path) -> tuple[list[str], dict[str, str]]:
    """Return the sorted names of the regular, visible files, and the cause for each other entry."""
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory")
    names, skipped_files = [], {}

    def skip_directory(error: OSError) -> None:
        skipped_files[Path(error.filename).relative_to(directory).as_posix()] = str(error.strerror)

    for parent, subdirectory_names, file_names in directory.walk(on_error=skip_directory):
        hidden_names = [name for name in subdirectory_names if name.startswith(".")]
        subdirectory_names[:] = [
            name
            for name in subdirectory_names
            if not name.startswith(".") and (parent / name).resolve() != excluded_directory
        ]
        for path in [parent / name for name in subdirectory_names if _is_output_directory(parent / name)]:
            subdirectory_names.remove(path.name)
            skipped_files[path.relative_to(directory).as_posix()] = "it is the output directory of another run"
        for path in (parent / name for name in file_names + hidden_names):
            name = path.relative_to(directory).as_posix()
            if path.name.startswith("."):
                skipped_files[name] = "it is hidden"
            elif not path.is_file():
                skipped_files[name] = "it is neither a regular file nor a link to one"
            else:
                names.append(name)
    return sorted(names), skipped_files
