"""Inpainting, super-resolution and deblurring of a photograph by FPS-SMC."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter
from sklearn.datasets import load_sample_image
from torchvision.transforms.functional import to_tensor

from pai_torch.core.metrics import compute_psnr
from pai_torch.diffusion import load_prior, restore_image
from pai_torch.plotting.restoration import plot_image, plot_std


def run_demo(seed: int = 0, device: str = "auto", size: int = 96) -> tuple[Figure, dict[str, float]]:
    photograph = Image.fromarray(load_sample_image("flower.jpg"))
    original = photograph.resize((size, size), Image.Resampling.LANCZOS, box=(150, 50, 490, 390))
    mask = Image.new("L", original.size)
    ImageDraw.Draw(mask).line(
        [(size * x, size * y) for x, y in [(0.1, 0.15), (0.4, 0.7), (0.6, 0.3), (0.9, 0.8)]], fill=255, width=size // 16
    )
    scratched = Image.composite(Image.new("RGB", original.size, "white"), original, mask)
    shrunk = original.resize((size // 4, size // 4), Image.Resampling.BICUBIC)
    blurred = Image.fromarray(gaussian_filter(np.asarray(original, float), 2, axes=(0, 1)).round().astype(np.uint8))
    tasks: dict[str, tuple[Image.Image, dict[str, Any]]] = {
        "Scratched": (scratched, {"mask": mask}),
        "Shrunk 4 times": (shrunk, {"factor": 4}),
        "Blurred": (blurred, {"blur_kernel": 2.0}),
    }

    prior, truth = load_prior("google/ddpm-cifar10-32", device=device), to_tensor(original)
    figure, scores = Figure(figsize=(12, 7.2), layout="constrained"), {}
    for panels, (name, (image, options)) in zip(figure.subplots(3, 5), tasks.items(), strict=True):
        restoration = restore_image(image, prior=prior, num_samples=4, seed=seed, **options)
        assert restoration.std is not None
        baseline = to_tensor(image.resize(original.size, Image.Resampling.BICUBIC))
        gain = compute_psnr(restoration.estimate, truth) - compute_psnr(baseline, truth)
        scores[f"{name}: PSNR gain over the input (dB)"] = gain
        plot_image(panels[0], truth, "Original")
        plot_image(panels[1], to_tensor(image), name)
        plot_image(panels[2], restoration.estimate, "Restored")
        plot_image(panels[3], restoration.samples[0], "A posterior sample")
        plot_std(panels[4], restoration.std)
    return figure, scores
