"""Seeds for the parts of a computation, so that a result does not depend on the order or the process of its parts."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from pai_torch.core.devices import create_generator


def derive_seed(*keys: int | str) -> int:
    """Return a 64-bit hash of `keys` that is the same in every process."""
    return int.from_bytes(hashlib.blake2b("/".join(map(str, keys)).encode(), digest_size=8).digest())


def draw_seed(generator: torch.Generator) -> int:
    """Return a seed from `generator`, for code that accepts no torch generator."""
    return int(torch.randint(2**62, (), generator=generator, device=generator.device))


@contextmanager
def seed_global_generators(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the generators of the CPU and of `device` within the block, for code that accepts no generator."""
    accelerators = [] if device is None or device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type if device else "cpu"):
        torch.default_generator.manual_seed(seed)
        for accelerator in accelerators:
            state = create_generator(seed, accelerator).get_state()
            torch.get_device_module(accelerator).set_rng_state(state, accelerator)
        yield
