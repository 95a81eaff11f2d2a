import numpy as np
import pytest
import scipy.fft
import scipy.ndimage
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from pai_torch.diffusion import DiffusionPrior, InpaintingOperator, LinearMeasurement, restore_image
from pai_torch.diffusion.bases import CosineBasis
from pai_torch.diffusion.covariance import Covariance, build_natural_image_covariance
from pai_torch.diffusion.photographs import windows
from pai_torch.diffusion.photographs.multiscale import MultiscalePrior
from pai_torch.diffusion.photographs.spectrum_fitting import fit_gaussian
from pai_torch.diffusion.photographs.tiling import plan_tiling
from pai_torch.diffusion.tasks import build_task
from pai_torch.io.images import DecodedImage


class CountingDenoiser:
    """The Wiener filter of natural 32x32 tiles. It records the size of each batch."""

    def __init__(self):
        self.covariance, self.batch_sizes = build_natural_image_covariance((3, 32, 32)), []

    def __call__(self, noisy, noise_std):
        self.batch_sizes.append(len(noisy))
        return 0.5 + self.covariance.add_precision(noise_std**-2).apply(noisy - 0.5) / noise_std**2


@pytest.fixture
def prior():
    return DiffusionPrior(CountingDenoiser(), (3, 32, 32), device="cpu", dtype=torch.float64, max_batch_size=16)


def generate_waves(height, width):
    rows, columns = np.ogrid[:height, :width]
    waves = np.sin(rows / 9, dtype=np.float32) * np.cos(columns / 13, dtype=np.float32)
    return np.dstack([(128 + amplitude * waves).astype(np.uint8) for amplitude in (90, 60, 30)])


def restore(pixels, prior, hole=None, **options):
    mask = None if hole is None else Image.fromarray(hole)
    return restore_image(
        Image.fromarray(pixels), mask, prior, **{"num_steps": 4, "num_samples": 0, "seed": 0} | options
    )


def compute_rmse(actual, expected):
    return np.sqrt(np.mean((np.array(actual, dtype=float) - expected) ** 2))


def test_cosine_basis_is_the_same_above_the_fft_size(generator):
    images = torch.randn(1, 3, 150, 131, generator=generator, dtype=torch.float64)
    expected = images.numpy()
    for axis in (1, 2, 3):
        expected = scipy.fft.dct(expected, axis=axis, norm="ortho")
    np.testing.assert_allclose(CosineBasis().to_coefficients(images), expected, atol=1e-12)
    torch.testing.assert_close(CosineBasis().from_coefficients(torch.from_numpy(expected)), images)


@given(st.integers(1, 150), st.integers(1, 150), st.floats(0.01, 0.2), st.integers(0, 1000))
def test_tiles_cover_the_region_and_each_is_near_it(height, width, noise_std, seed):
    random, region = np.random.default_rng(seed), np.zeros((height, width), dtype=bool)
    region[random.integers(height, size=3), random.integers(width, size=3)] = True
    tiling, is_covered = plan_tiling(torch.from_numpy(region), (32, 32), noise_std), np.zeros_like(region)
    assert tiling.size == (height, width)
    for top, left in tiling.corners:
        assert region[max(top - 3, 0) : top + 35, max(left - 3, 0) : left + 35].any()
        assert top + 32 <= max(height, 32)
        assert left + 32 <= max(width, 32)
        is_covered[top : top + 32, left : left + 32] = True
    assert is_covered[region].all()


@pytest.mark.parametrize("size", [(7, 5), (33, 31), (20, 150), (100, 90)])
@pytest.mark.parametrize("noise_std", [0.05, 0.6, 9.0])
def test_multiscale_denoiser_is_exact_for_white_noise(size, noise_std, generator):
    """Shrinking by the DCT divides signal and noise alike, so the tile prior's variance follows its noise level."""
    gain, shape = 0.04 / (0.04 + noise_std**2), (3, *size)
    tile_prior = DiffusionPrior(
        lambda noisy, _: 0.3 + gain * (noisy - 0.3), (3, 32, 32), device="cpu", max_batch_size=5
    )
    covariance, region = (
        Covariance(torch.full(shape, 0.04).double(), CosineBasis()),
        torch.zeros(size, dtype=torch.bool),
    )
    region[: size[0] // 2] = True
    multiscale = MultiscalePrior(tile_prior, torch.tensor(0.3), covariance, region, (0.01, 1), lambda count: None)
    noisy = torch.randn(2, *shape, generator=generator, dtype=torch.float64)
    torch.testing.assert_close(multiscale.denoise(noisy, noise_std), 0.3 + gain * (noisy - 0.3), atol=1e-6, rtol=0)


def test_tile_prior_is_told_the_noise_that_its_tiles_have(generator):
    ratios = []

    def denoise(noisy, noise_std):
        ratios.append(float(noisy.std()) / noise_std)
        return noisy

    shape, region = (3, 200, 160), torch.ones(200, 160, dtype=torch.bool)
    tile_prior, covariance = DiffusionPrior(denoise, (3, 32, 32), device="cpu"), build_natural_image_covariance(shape)
    multiscale = MultiscalePrior(tile_prior, torch.zeros(()), covariance, region, (0.01, 1), lambda count: None)
    for noise_std in (0.1, 1.0, 20.0):
        multiscale.denoise(noise_std * torch.randn(1, *shape, generator=generator, dtype=torch.float64), noise_std)
    assert ratios == pytest.approx([1, 1, 1], abs=0.05)


@pytest.mark.parametrize("exponent", [1.0, 1.4, 1.8])
def test_spectrum_is_recovered(exponent, generator):
    shape = torch.Size([3, 128, 128])
    spectrum = build_natural_image_covariance(shape, exponent)
    expected = Covariance(spectrum.variances * torch.tensor([0.3, 2, 5])[:, None, None], spectrum.basis)
    image = expected.apply_root(torch.randn(shape, generator=generator, dtype=torch.float64))
    operator = InpaintingOperator(torch.rand(128, 128, generator=generator) < 0.8)
    _, actual = fit_gaussian(LinearMeasurement(operator, image).bind(shape, torch.device("cpu")))
    torch.testing.assert_close(actual.variances, expected.variances, rtol=0.35, atol=0)


@given(st.integers(2, 400), st.integers(2, 400), st.sampled_from([0.0, 0.02]), st.integers(0, 1000))
def test_window_targets_partition_the_changed_pixels(height, width, noise_std, seed):
    random, hole = np.random.default_rng(seed), np.zeros((height, width), dtype=bool)
    for _ in range(4):
        top, left = random.integers(height), random.integers(width)
        hole[top : top + int(2 ** random.uniform(0, 9)), left : left + int(2 ** random.uniform(0, 9))] = True
    hole[0, 0], hole[-1, -1] = False, True
    task = build_task(DecodedImage(torch.zeros(1, height, width)), mask=Image.fromarray(hole), noise_std=noise_std)
    counts = torch.zeros(height, width, dtype=torch.int)
    for window in windows.plan_windows(task, 32):
        assert not hole[window.area].all()
        counts[window.area] += window.target
    assert np.array_equal(counts, hole | (noise_std > 0))


@pytest.mark.parametrize("size", [(31, 33), (80, 48), (5, 7), (1, 9)])
@pytest.mark.parametrize("variant", ["twisted", "dou_song"])
@pytest.mark.parametrize("options", [{}, {"noise_std": 0.02}, {"factor": 3}, {"blur_kernel": 1.0}])
def test_any_size_is_neither_cropped_nor_stretched(prior, size, variant, options):
    pixels, factor = generate_waves(*size), options.get("factor", 1)
    result = restore(pixels, prior, variant=variant, num_samples=2, num_steps=12, **options)
    assert result.samples.shape == (2, 3, factor * size[0], factor * size[1])
    assert result.num_denoiser_evaluations == sum(prior.denoiser.batch_sizes)
    shrunk = np.array(result.image.resize(size[::-1], Image.Resampling.BICUBIC))
    is_observed = np.ones(size, dtype=bool) if result.task.hole is None else ~result.task.hole.numpy()
    assert compute_rmse(shrunk[is_observed], pixels[is_observed]) <= (
        bool(options) and {"twisted": 8, "dou_song": 25}[variant]
    )


def test_twelve_megapixels_cost_no_more_tiles_than_a_crop(prior):
    pixels, hole = generate_waves(3000, 4000), np.zeros((3000, 4000), dtype=bool)
    hole[1500:1504, 2000:2400] = hole[1400:1420, 2100:2120] = True
    result, cropped = (
        restore(pixels, prior, hole),
        restore(pixels[1280:1600, 1920:2560], prior, hole[1280:1600, 1920:2560]),
    )
    assert result.num_denoiser_evaluations == cropped.num_denoiser_evaluations < 120
    assert max(prior.denoiser.batch_sizes) <= 16
    restored = np.array(result.image)
    assert np.array_equal(restored[~hole], pixels[~hole])
    assert compute_rmse(restored[hole], pixels[hole]) < 0.25 * pixels[hole].std()


@pytest.mark.parametrize("options", [{"factor": 4}, {"blur_kernel": [[1, 0, 0], [0, 2, 0], [0, 1, 1]]}])
def test_windows_leave_no_seams(prior, options, monkeypatch):
    size = np.array([160, 200]) // options.get("factor", 1)
    pixels = generate_waves(*size)
    whole = restore(pixels, prior, **options)
    monkeypatch.setattr(windows, "_IMAGE_CELL_SIZE", 64)
    divided = restore(pixels, prior, **options)
    assert divided.num_denoiser_evaluations > whole.num_denoiser_evaluations
    assert 255 * (divided.estimate - whole.estimate).abs().max() < 4


@pytest.mark.parametrize("amplitude", [3, 12])
def test_samples_of_a_smooth_region_have_its_contrast(amplitude):
    """A tile prior that draws a pattern of its own contrast draws it as faintly as the hole's surroundings."""
    pattern = 0.5 + 0.25 * torch.sin(torch.arange(32.0) / 2).expand(3, 32, 32)
    prior = DiffusionPrior(lambda noisy, std: pattern.lerp(noisy, 1e-3 / (1e-3 + std**2)), (3, 32, 32), device="cpu")
    pixels = np.random.default_rng(0).normal(200, amplitude, (96, 96, 3)).round().astype(np.uint8)
    hole = np.pad(np.ones((32, 32), dtype=bool), 32)
    filled = 255 * restore(pixels, prior, hole, num_samples=2, num_steps=12).samples[..., 32:64, 32:64]
    assert float((filled - 200).square().mean().sqrt()) < 2 * amplitude


def test_contrast_gain_leaves_the_denoiser_of_a_gaussian_exact(generator):
    """White noise of variance 0.04/gain² around any color has the variance 0.04 of the tile prior once amplified."""
    gain, color, shape = 5.0, torch.tensor(0.9, dtype=torch.float64), (3, 32, 32)
    center, variance = 0.5 + 0.4 / gain, 0.04 / gain**2
    tile_prior = DiffusionPrior(lambda x, std: center + 0.04 / (0.04 + std**2) * (x - center), shape, device="cpu")
    covariance, region = build_natural_image_covariance(shape), torch.ones(32, 32, dtype=torch.bool)
    multiscale = MultiscalePrior(tile_prior, color, covariance, region, (0.01, 1), lambda count: None, gain)
    noisy = torch.rand(2, *shape, generator=generator, dtype=torch.float64)
    expected = color + variance / (variance + 0.03**2) * (noisy - color)
    torch.testing.assert_close(multiscale.denoise(noisy, 0.03), expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("options", [{"factor": 2}, {"blur_kernel": 1.5}])
def test_colors_of_transparent_pixels_do_not_reach_visible_ones(prior, options):
    pixels = np.full((24, 24, 4), (90, 140, 200, 255), dtype=np.uint8)
    pixels[:, 12:] = (255, 0, 0, 0)
    restored = np.array(restore(pixels, prior, **options).image)
    assert np.abs(restored[restored[..., 3] > 0, :3] - np.array([90, 140, 200])).max() <= 3
