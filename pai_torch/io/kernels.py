"""Read blur kernels from images, NumPy arrays and text files."""

import csv
import os
import re
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from pai_torch.core.errors import InputError
from pai_torch.io.decoding import Raster, decode_raster

_IMAGE_SUFFIXES = (".bmp", ".heic", ".heif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")


def read_kernel(path: str | os.PathLike[str]) -> torch.Tensor:
    """Read a finite, unnormalized 2-D float64 kernel. The suffix of `path` selects an image, `.npy` or text.

    Raises:
        InputError: The file is unreadable, or is not a 2-D array of finite numbers with a nonzero value.
    """
    path = Path(path)
    raster = decode_raster(path) if path.suffix.lower() in _IMAGE_SUFFIXES else None
    try:
        if raster is not None:
            kernel = _convert_raster(raster)
        elif path.suffix.lower() == ".npy":
            kernel = _read_array(path)
        else:
            kernel = _parse_table(path.read_text(encoding="utf-8-sig"))
        _check_values(kernel)
    except UnicodeDecodeError:
        cause = "it is not UTF-8 text, and its suffix is not .npy or that of a supported image format"
    except OSError as error:
        cause = error.strerror or str(error)
    except (ValueError, csv.Error) as error:
        cause = str(error)
    else:
        return torch.from_numpy(kernel)
    raise InputError(f"Cannot read the kernel {path}: {cause}.")


def _check_values(kernel: NDArray[np.float64]) -> None:
    if not np.isfinite(kernel).all():
        row, column = np.argwhere(~np.isfinite(kernel))[0]
        raise InputError(f"the value in row {row + 1}, column {column + 1} is {kernel[row, column]}, not finite")
    if not kernel.any():
        raise InputError("it has no nonzero value")


def _convert_raster(raster: Raster) -> NDArray[np.float64]:
    samples = raster.samples.astype(np.float64)
    if raster.samples.dtype.kind == "u":
        samples /= np.iinfo(raster.samples.dtype).max
    if samples.shape[-1] in (2, 4):
        samples = samples[..., :-1] * samples[..., -1:]
    if samples.shape[-1] == 3 and np.ptp(samples, axis=-1).max() > 0.1 * samples.max():
        raise InputError("it is a color image; a kernel image must be gray, with no colormap")
    kernel: NDArray[np.float64] = samples.mean(axis=-1)
    return kernel


def _read_array(path: Path) -> NDArray[np.float64]:
    try:
        # A memory map never unpickles, and checks the declared shape against the file size before allocating.
        array = np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        raise InputError(f"it is not a complete .npy file of numbers ({' '.join(str(error).split())})") from None
    if array.dtype.kind not in "biuf":
        raise InputError(f"its dtype is {array.dtype}, not a real number type")
    values = array.squeeze() if array.ndim > 2 else array
    if values.ndim != 2:
        raise InputError(f"its shape is {array.shape}, not (height, width)")
    return np.array(values, dtype=np.float64, order="C")


def _parse_table(text: str) -> NDArray[np.float64]:
    rows = _split_cells(text)
    cells = [cell for row in rows.values() for cell in row]
    # A comma inside a cell is a decimal separator, unless the file also allows reading it as a thousands separator.
    has_decimal_comma = not any("." in cell for cell in cells) and any(
        "," in cell and not re.fullmatch(r"[-+]?[1-9]\d{0,2}(,\d{3})+", cell) for cell in cells
    )
    values: list[list[float]] = []
    for line_number, row in rows.items():
        values.append([_parse_number(cell, line_number, has_decimal_comma) for cell in row])
        if len(row) != len(values[0]):
            raise InputError(f"line {line_number} has {len(row)} values, but the first row has {len(values[0])}")
    kernel = np.array(values, dtype=np.float64)
    if _starts_with_indices(kernel):
        raise InputError("its first row is the column indices 0, 1, ...; save it with no header, or as .npy")
    if _starts_with_indices(kernel.T):
        raise InputError("its first column is the row indices 0, 1, ...; save it with no index, or as .npy")
    return kernel


def _starts_with_indices(table: NDArray[np.float64]) -> bool:
    """Return whether the first row is the header 0, 1, ... that pandas writes."""
    if table.ndim != 2 or min(table.shape) < 2 or table.size == 4:
        return False
    height, width = table.shape
    if not np.array_equal(table[0], np.arange(width)):
        return False
    # An integer kernel can start with 0, 1 or, like a square diagonal blur, with 0, 1, 2.
    return width not in (2, height) or not np.array_equal(table, table.round())


def _split_cells(text: str) -> dict[int, list[str]]:
    """Return the cells of each nonempty row by line number, without comments and trailing separators."""
    # A comment needs a space after its "#", because a spreadsheet error such as #DIV/0! must not hide a row.
    lines = [re.sub(r"#(\s.*|$)", "", line).replace("\N{MINUS SIGN}", "-") for line in text.splitlines()]
    table = "\n".join(line.strip() for line in lines if line.strip())
    if re.fullmatch(r"0,\d+(\n0,\d+)*", table):
        raise InputError(f"{table.split()[0]!r} is either one number or two; use a decimal point")
    if ";" in table:
        delimiter = ";"
    elif "," in table and not re.search(r'[\d."][^\S\n]+[-+\d."]', table):
        delimiter = ","
    else:
        delimiter = "\t" if "\t" in table and " " not in table else " "
    rows = {}
    for line_number, line in enumerate(lines, start=1):
        reader = csv.reader([line.rstrip().rstrip(delimiter)], delimiter=delimiter, skipinitialspace=True)
        row = line.split() if delimiter == " " else next(reader)
        if cells := [cell.strip().strip('"') for cell in row]:
            rows[line_number] = cells
    return rows


def _parse_number(cell: str, line_number: int, has_decimal_comma: bool) -> float:
    try:
        return float(cell.replace(",", ".") if has_decimal_comma else cell)
    except ValueError:
        raise InputError(
            f"line {line_number} has {cell[:40]!r}, which is not a plain number; "
            "remove any header, fill empty cells and use no thousands separator"
        ) from None
