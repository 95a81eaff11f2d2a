import pytest
import torch
from PIL import Image

from pai_torch.diffusion import FPSSMC, ComposedOperator, LinearMeasurement, load_prior, restore_image, run_fps_smc

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(scope="module")
def priors(small_checkpoint):
    cpu_prior = load_prior(small_checkpoint, device="cpu")
    cpu_prior.increase_precision()
    return cpu_prior, load_prior(small_checkpoint, device="cuda")


def test_graph_replay_equals_the_cpu_for_new_inputs(priors, generator):
    cpu_prior, cuda_prior = priors
    inputs = [
        (torch.rand(size, 3, 16, 16, generator=generator), 0.02 * step) for step in range(1, 7) for size in (2, 5)
    ]
    outputs = [cuda_prior.denoise(noisy.cuda(), noise_std) for noisy, noise_std in inputs]
    assert {2, 5} <= {shape[0] for shape in cuda_prior.network._graphs}
    for (noisy, noise_std), actual in zip(inputs, outputs, strict=True):
        torch.testing.assert_close(actual.cpu(), cpu_prior.denoise(noisy, noise_std), atol=2e-3, rtol=0)


@pytest.mark.parametrize("variant", ["twisted", "dou_song"])
def test_point_estimate_equals_the_cpu(priors, small_checkpoint, build_operator, variant, generator):
    operator, cuda_prior = ComposedOperator(build_operator((3, 16, 16))), load_prior(small_checkpoint, device="cuda")
    cuda_prior.increase_precision()
    measurement = LinearMeasurement(operator, operator.apply(torch.rand(1, 3, 16, 16, generator=generator))[0], 0.05)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected, actual = (
            run_fps_smc(prior, measurement, variant=variant, temperature=0, num_steps=5).mean
            for prior in (priors[0], cuda_prior)
        )
    assert actual.is_cuda
    torch.testing.assert_close(actual.cpu(), expected, atol=5e-3, rtol=0)


@pytest.mark.parametrize("size", [(16, 16), (33, 31), (90, 70)])
@pytest.mark.parametrize("options", [{}, {"factor": 2}, {"blur_kernel": 1.0}], ids=["inpaint", "enlarge", "deblur"])
def test_restoration_equals_the_cpu(priors, photograph_path, size, options):
    image = Image.open(photograph_path).resize(size)
    expected, actual = (
        restore_image(image, prior=prior, **options, num_steps=4, num_samples=num_samples, seed=0)
        for prior, num_samples in zip(priors, (0, 2), strict=True)
    )
    assert actual.device.type == "cuda"
    assert actual.image.size == expected.image.size
    assert (actual.estimate - expected.estimate).abs().mean() < 0.003
    assert 0 < actual.std.mean() < 0.5


@pytest.mark.parametrize("variant", ["twisted", "dou_song"])
def test_steps_do_not_synchronize_and_a_seed_repeats(priors, build_operator, variant, monkeypatch):
    operator = ComposedOperator(build_operator((3, 16, 16)))
    y = operator.apply(torch.full((1, 3, 16, 16), 0.4))[0].cuda()
    sampler = FPSSMC(priors[1], LinearMeasurement(operator, y, 0.05), variant=variant, num_particles=3, num_steps=5)
    expected, step = sampler.run(2, seed=0).samples, sampler._sampler.step

    def step_without_synchronization(*arguments):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return step(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(sampler._sampler, "step", step_without_synchronization)
    torch.testing.assert_close(sampler.run(2, seed=0).samples, expected, atol=1e-3, rtol=0)
