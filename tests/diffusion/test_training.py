import sys

import numpy as np
import pytest
import scipy.fft
import torch
from diffusers import DDPMScheduler
from PIL import Image
from safetensors.torch import load_file, save_file

from pai_torch.core.distributed import ProcessGroup
from pai_torch.core.errors import InputError
from pai_torch.diffusion import load_prior
from pai_torch.diffusion.priors.moments import write_moments
from pai_torch.diffusion.training import TrainingSettings, train_prior
from pai_torch.diffusion.training import trainer as trainer_module
from pai_torch.diffusion.training.dataset import TrainingExamples, open_image_cache
from pai_torch.diffusion.training.moment_estimation import estimate_moments
from pai_torch.diffusion.training.network import build_unet
from pai_torch.diffusion.training.trainer import Trainer, compute_squared_errors
from pai_torch.io.image_transforms import resize_to_cover


def build_trainer(**options):
    settings = TrainingSettings(size=8, num_base_channels=8, num_residual_blocks=1, batch_size=2, **options)
    settings = settings.fill_defaults()
    unet, scheduler = build_unet(settings, 1)
    return unet, Trainer(unet, scheduler, settings, ProcessGroup(torch.device("cpu")))


@pytest.fixture
def batch(generator):
    images, noise = torch.rand(2, 1, 8, 8, generator=generator), torch.randn(2, 1, 8, 8, generator=generator)
    return images, noise, torch.tensor([100, 700])


@pytest.mark.parametrize("prediction_type", ["epsilon", "v_prediction", "sample"])
def test_loss_is_the_squared_offset_from_the_exact_prediction(prediction_type, batch):
    scheduler, clean = DDPMScheduler(prediction_type=prediction_type), 2 * batch[0] - 1

    def predict(noisy, timesteps, return_dict):
        alpha_bar = (1 - torch.linspace(1e-4, 0.02, 1000)).cumprod(0)[timesteps].view(-1, 1, 1, 1)
        noise = (noisy - alpha_bar.sqrt() * clean) / (1 - alpha_bar).sqrt()
        velocity = alpha_bar.sqrt() * noise - (1 - alpha_bar).sqrt() * clean
        return ({"epsilon": noise, "v_prediction": velocity, "sample": clean}[prediction_type] + 0.5,)

    torch.testing.assert_close(compute_squared_errors(predict, scheduler, *batch), torch.full((2,), 0.25))


def test_average_follows_its_recursion(batch):
    unet, trainer = build_trainer(ema_decay=0.2, learning_rate=0.01, num_steps=4)
    expected = unet.conv_in.weight.detach().clone()
    for decay in (1 / 10, 2 / 11, 0.2, 0.2):
        trainer.run_step(*batch)
        expected = decay * expected + (1 - decay) * unet.conv_in.weight.detach()
    torch.testing.assert_close(trainer.ema_unet.conv_in.weight, expected, atol=1e-6, rtol=0)
    assert trainer.losses[-1] < trainer.losses[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_checkpoint_continues_exactly_in_each_precision(dtype, batch, monkeypatch, tmp_path):
    monkeypatch.setattr(trainer_module, "select_dtype", lambda device: dtype)
    (unet, first), (_, second) = build_trainer(num_steps=4), build_trainer(num_steps=4)
    output_dtypes = set()
    unet.conv_out.register_forward_hook(lambda module, inputs, output: output_dtypes.add(output.dtype))
    for _ in range(2):
        first.run_step(*batch)
    first.save_checkpoint(tmp_path / "first")
    second.load_checkpoint(tmp_path / "first")
    for name, trainer in {"first": first, "second": second}.items():
        trainer.run_step(*batch)
        trainer.save_checkpoint(tmp_path / name)
    assert output_dtypes == {dtype}
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()


@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked on Linux only")
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize(
    "device",
    ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"))],
)
def test_workers_do_not_run_the_calling_script_again(device, monkeypatch, tmp_path):
    (tmp_path / "script.py").write_text("raise SystemExit('the script ran again')")
    monkeypatch.setattr(sys.modules["__main__"], "__spec__", None)
    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(tmp_path / "script.py"), raising=False)
    (tmp_path / "images").mkdir()
    Image.new("L", (8, 8), 51).save(tmp_path / "images" / "gray.png")
    settings = TrainingSettings(size=8, num_base_channels=8, num_residual_blocks=1, batch_size=2, num_steps=2)
    summary = train_prior(tmp_path / "images", tmp_path / "prior", settings, device=device, num_workers=1)
    assert summary["device"] == device
    assert float(load_prior(tmp_path / "prior", device=device).mean.mean()) == pytest.approx(0.2, abs=1e-3)


def test_each_epoch_visits_each_image_once_in_a_new_order(tmp_path):
    with open_image_cache(tmp_path, (8, 8)) as cache_image:
        images = [cache_image(torch.full((1, 9 + 5 * level, 20), level / 8)) for level in range(8)]
        examples = TrainingExamples(images, (3, 8, 8), 1000, TrainingSettings())
        levels = [round(8 * float(examples[index][0].mean())) for index in range(16)]
    assert sorted(levels[:8]) == sorted(levels[8:]) == list(range(8))
    assert levels[:8] != levels[8:]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("flip", [False, True])
def test_crops_span_the_requested_fractions_and_orientations(flip, tmp_path):
    with open_image_cache(tmp_path, (32, 32)) as cache_image:
        images = [cache_image(torch.linspace(0, 1, 64).expand(1, 64, 64))]
        examples = TrainingExamples(images, (1, 8, 8), 1000, TrainingSettings(min_crop_fraction=0.25, flip=flip))
        slopes = torch.stack([examples[index][0][0, 0, 2:6].diff().mean() * 8 for index in range(60)])
    assert 0.24 < slopes.abs().min() < 0.3
    assert 0.85 < slopes.abs().max() < 1.05
    assert (slopes < 0).any() == flip


def test_resize_equals_a_central_crop_resized_by_pillow(generator):
    pixels = 0.2 + 0.6 * torch.rand(1, 24, 40, generator=generator)
    expected = Image.fromarray(pixels[0, :, 8:32].numpy()).resize((8, 8), Image.Resampling.BICUBIC)
    np.testing.assert_allclose(resize_to_cover(pixels, (8, 8))[0], expected, atol=1e-5)
    assert resize_to_cover(torch.zeros(3, 1, 5000), (8, 16), 2).shape == (3, 8, 32)


def test_moments_converge_to_those_of_a_gaussian():
    rng, num_images = np.random.default_rng(0), 3000
    mean, variances = rng.uniform(0.4, 0.6, (3, 4, 6)), rng.uniform(0.01, 0.03, (3, 4, 6))
    coefficients = variances**0.5 * rng.standard_normal((num_images, 3, 4, 6))
    images = mean + scipy.fft.idctn(coefficients, axes=(1, 2, 3), norm="ortho")
    actual_mean, actual_variances = estimate_moments(torch.from_numpy(images), num_images)
    np.testing.assert_allclose(actual_mean, mean, atol=4 * (0.03 / num_images) ** 0.5)
    np.testing.assert_allclose(
        actual_variances.flatten()[1:], variances.flatten()[1:], rtol=5 * (2 / num_images) ** 0.5
    )


def test_moments_of_one_image_fit_another_part_of_the_photograph(photograph_path):
    pixels = torch.from_numpy(np.array(Image.open(photograph_path).convert("RGB"))).permute(2, 0, 1) / 255
    mean, variances = estimate_moments([pixels[:, :16, :16]], 1)
    residuals = scipy.fft.dctn((pixels[:, 16:32, 16:32] - mean).numpy(), norm="ortho")
    assert 0.1 < np.mean(residuals**2 / variances.numpy()) < 10
    assert estimate_moments([torch.ones(3, 8, 8)], 1)[1].min() > 1e-6


def test_moments_beside_the_weights_are_loaded_and_validated(save_checkpoint, generator):
    directory = save_checkpoint()
    path = directory / "unet" / "moments.safetensors"
    mean, variances, signal = torch.rand(3, 3, 16, 16, generator=generator, dtype=torch.float64)
    write_moments(path, mean.clone(), variances.clone())
    prior = load_prior(directory, device="cpu")
    expected = scipy.fft.idctn(variances.numpy() * scipy.fft.dctn(signal.numpy(), norm="ortho"), norm="ortho")
    np.testing.assert_allclose(prior.covariance.apply(signal), expected, atol=1e-12)
    assert torch.equal(prior.mean, mean)
    assert not prior.fit_covariance_scale

    tensors = {name: value.clone() for name, value in load_file(path).items()}
    for changes, version, message in [
        ({}, "2", "format_version 2"),
        ({"mean": torch.zeros(3, 8, 8)}, "1", "has shapes"),
        ({"cosine_variances": -variances}, "1", "positive"),
    ]:
        save_file(tensors | changes, path, {"format_version": version})
        with pytest.raises(InputError, match=message):
            load_prior(directory)
    path.write_bytes(b"truncated")
    with pytest.raises(InputError, match="cannot read"):
        load_prior(directory)
