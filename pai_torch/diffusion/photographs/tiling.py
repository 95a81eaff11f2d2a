"""The resolution at which a noise level is denoised, and the tiles that cover a region at that resolution."""

import math
import random
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import adaptive_max_pool2d, max_pool2d

# Shrinking an image by f divides its noise by f. A prior of 32 pixels resolves detail below this noise level.
_MAX_TILE_NOISE_STD = 0.25
_REFERENCE_TILE_SIZE = 32
_OVERLAP = 1
# Pixels around the region that the tiles cover too.
_MARGIN = 3
_NUM_CANDIDATE_GRIDS = 6


@dataclass(frozen=True)
class Tiling:
    """Tiles with their top left `corners` in an image resized to `size`."""

    size: tuple[int, int]
    corners: list[tuple[int, int]]


def plan_tiling(region: Tensor, tile_size: tuple[int, int], noise_std: float) -> Tiling:
    """Cover the Boolean `region` with a grid whose offset changes with `noise_std`, so that no seam persists.

    Along an axis that is shorter than a tile, there is one tile, which the caller pads.
    """
    factor = noise_std / (_MAX_TILE_NOISE_STD * min(tile_size) / _REFERENCE_TILE_SIZE)
    max_factor = max(size / tile for size, tile in zip(region.shape, tile_size, strict=True))
    height, width = (math.ceil(size / max(1.0, min(factor, max_factor)) - 1e-6) for size in region.shape)
    shrunk = adaptive_max_pool2d(region[None].float(), (height, width))
    needed = max_pool2d(shrunk, 2 * _MARGIN + 1, stride=1, padding=_MARGIN)[0].numpy() > 0
    offsets = random.Random(f"{noise_std:.6g}")

    def select_cells(size: int, tile: int, is_needed: list[bool]) -> list[tuple[int, slice]]:
        """Return each tile's start along one axis, and the range that it is responsible for."""
        first, stop = is_needed.index(True), size - is_needed[::-1].index(True)
        if stop - first <= tile:
            return [(max(0, min((first + stop - tile) // 2, size - tile)), slice(first, stop))]
        stride = tile - _OVERLAP
        starts = range(first - offsets.randrange(stride), stop, stride)
        return [(max(0, min(start, size - tile)), slice(max(start, 0), start + stride)) for start in starts]

    def build_grid() -> list[tuple[int, int]]:
        rows = select_cells(height, tile_size[0], needed.any(1).tolist())
        columns = select_cells(width, tile_size[1], needed.any(0).tolist())
        return sorted({(top, left) for top, row in rows for left, column in columns if needed[row, column].any()})

    return Tiling((height, width), min((build_grid() for _ in range(_NUM_CANDIDATE_GRIDS)), key=len))


def build_blending_weights(tile_size: tuple[int, int], device: torch.device) -> Tensor:
    """Return a Hann window that is positive at the tile's edges."""
    rows, columns = (torch.hann_window(size + 2, False, dtype=torch.float64, device=device)[1:-1] for size in tile_size)
    return torch.outer(rows, columns)
