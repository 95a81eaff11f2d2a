"""A prior over images of any size, from a prior over tiles."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from pai_torch.diffusion.covariance import Covariance
from pai_torch.diffusion.operators.blur import reflect_indices
from pai_torch.diffusion.photographs.tiling import build_blending_weights, plan_tiling
from pai_torch.diffusion.priors.base import DiffusionPrior


class MultiscalePrior(DiffusionPrior):
    """Denoises the low DCT frequencies with `tile_prior`, and the rest with the Wiener filter of N(mean, covariance).

    Tiles alone know nothing of larger structure, so the image is shrunk until its noise is low enough for a tile.
    Only tiles that touch `region` are evaluated, and their count is passed to `on_tiles`. Tiles are evaluated with
    their contrast around `mean` multiplied by `contrast_gain`, and `noise_std_range` is on that scale.
    """

    # A photograph's spectrum spans ten orders of magnitude, and exact solves take hundreds of iterations. This lets a
    # step miss y by a tenth of its own noise level.
    relative_nugget = 0.01

    def __init__(
        self,
        tile_prior: DiffusionPrior,
        mean: Tensor,
        covariance: Covariance,
        region: Tensor,
        noise_std_range: tuple[float, float],
        on_tiles: Callable[[int], None],
        contrast_gain: float = 1.0,
    ) -> None:
        super().__init__(
            self._denoise,
            covariance.variances.shape,
            mean=mean,
            covariance=covariance,
            is_image=True,
            noise_std_range=(noise_std_range[0] / contrast_gain, noise_std_range[1] / contrast_gain),
            device=covariance.variances.device,
            dtype=torch.float64,
        )
        self.schedule = tile_prior.schedule
        self._tile_prior, self._region, self._on_tiles = tile_prior, region, on_tiles
        # The mean color moves toward gray as the gain grows, which keeps amplified tiles inside [0, 1].
        self._contrast_gain, self._offset = contrast_gain, 0.5 + (mean - 0.5) / contrast_gain - contrast_gain * mean
        self._tile_size = tile_prior.shape[1], tile_prior.shape[2]
        self._mean_coefficients = covariance.basis.to_coefficients(self.mean.to(self.device))

    def increase_precision(self) -> bool:
        return self._tile_prior.increase_precision()

    def _denoise(self, noisy: Tensor, noise_std: float) -> Tensor:
        basis, variances = self.covariance.basis, self.covariance.variances
        coefficients = basis.to_coefficients(noisy)
        denoised = self._mean_coefficients.lerp(coefficients, variances / (variances + noise_std**2))
        tiling = plan_tiling(self._region, self._tile_size, self._contrast_gain * noise_std)
        low_band = ..., slice(tiling.size[0]), slice(tiling.size[1])
        gain = math.sqrt(math.prod(tiling.size) / self._region.numel())
        small_noisy, background = (basis.from_coefficients(gain * x[low_band]) for x in (coefficients, denoised))
        small_denoised = self._denoise_tiles(small_noisy, gain * noise_std, tiling.corners, background)
        denoised[low_band] = basis.to_coefficients(small_denoised) / gain
        return basis.from_coefficients(denoised)

    def _denoise_tiles(
        self, noisy: Tensor, noise_std: float, corners: list[tuple[int, int]], background: Tensor
    ) -> Tensor:
        """Blend the denoised tiles, one batch at a time. Pixels that no tile covers keep `background`."""
        (tile_height, tile_width), (height, width) = self._tile_size, noisy.shape[-2:]
        for axis, size, tile in ((-2, height, tile_height), (-1, width, tile_width)):
            if size < tile:
                noisy = noisy.index_select(axis, reflect_indices(torch.arange(tile, device=noisy.device), size))
        window = build_blending_weights(self._tile_size, noisy.device)
        total, weights = torch.zeros_like(noisy), torch.zeros_like(noisy[0, 0])
        areas = [(..., slice(top, top + tile_height), slice(left, left + tile_width)) for top, left in corners]
        num_areas_per_batch = max(1, self._tile_prior.max_batch_size // len(noisy))
        for start in range(0, len(areas), num_areas_per_batch):
            batch_areas = areas[start : start + num_areas_per_batch]
            tiles = self._offset + self._contrast_gain * torch.cat([noisy[area] for area in batch_areas])
            tiles = self._tile_prior.denoise(tiles, self._contrast_gain * noise_std)
            tiles = (tiles - self._offset) / self._contrast_gain
            for area, area_tiles in zip(batch_areas, tiles.split(len(noisy)), strict=True):
                total[area].addcmul_(window, area_tiles)
                weights[area].add_(window)
            self._on_tiles(len(tiles))
        weights = weights[:height, :width]
        return torch.where(weights > 0, total[..., :height, :width] / weights, background)
