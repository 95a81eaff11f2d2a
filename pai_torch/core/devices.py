"""Device selection and random number generators."""

import torch

from pai_torch.core.errors import InputError


def resolve_device(device: str | torch.device = "auto") -> torch.device:
    """Return the requested device, or the fastest available one for "auto"."""
    # device_count also counts GPUs whose driver is too old to use.
    num_gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    num_devices = {"cuda": num_gpus, "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    if device == "auto":
        device = next(name for name, count in num_devices.items() if count)
    try:
        resolved = torch.device(device)
    except RuntimeError as error:
        raise InputError(f"device must be auto, cpu, cuda or mps, got {device!r}") from error
    if (resolved.index or 0) >= num_devices.get(resolved.type, 0):
        raise InputError(f"device {str(resolved)!r} is not available on this machine; use device 'auto' or 'cpu'")
    return resolved


def get_float64_device(device: torch.device) -> torch.device:
    """Return `device` if it supports float64, and the CPU otherwise."""
    return device if device.type == "cuda" else torch.device("cpu")


def create_generator(seed: int | None, device: torch.device) -> torch.Generator:
    """Return a private generator, seeded by the operating system if `seed` is None."""
    generator = torch.Generator(device)
    if seed is None:
        generator.seed()
    else:
        generator.manual_seed(int(seed))
    return generator


def sample_standard_normal(shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    """Return float64 noise on the generator's device."""
    return torch.randn(shape, generator=generator, dtype=torch.float64, device=generator.device)


def generate_probes(shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """Return fixed standard normal float64 values, the same on every device, for randomized checks and estimates."""
    return sample_standard_normal(shape, create_generator(0, torch.device("cpu"))).to(device)


def generate_stratified_normal(num_samples: int, size: int) -> torch.Tensor:
    """Return fixed (num_samples, size) float64 normal values from a scrambled Sobol sequence, for expectations."""
    uniform = torch.quasirandom.SobolEngine(size, scramble=True, seed=0).draw(num_samples, dtype=torch.float64)
    values: torch.Tensor = torch.special.ndtri(uniform.clamp(1e-9, 1 - 1e-9))
    return values
