"""Associative scans, and the Rauch–Tung–Striebel recursion as one of them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pai_torch.filtering.system import Moments

type Elements = Sequence[Tensor]


def scan_elements(combine: Callable[[Elements, Elements], Elements], elements: Elements) -> Elements:
    """Return every prefix along axis 1, with linear work and logarithmic depth."""
    length = elements[0].shape[1]
    if length < 2:
        return elements
    odd = scan_elements(combine, combine([x[:, :-1:2] for x in elements], [x[:, 1::2] for x in elements]))
    num_even = (length - 1) // 2
    even = (
        combine([x[:, :num_even] for x in odd], [x[:, 2::2] for x in elements]) if num_even else [x[:, :0] for x in odd]
    )
    return [
        torch.cat([x[:, :1], torch.stack([y[:, :num_even], z], 2).flatten(1, 2), y[:, num_even:]], 1)
        for x, y, z in zip(elements, odd, even, strict=True)
    ]


def scan_backward(gains: Tensor, means: Tensor, covariances: Tensor) -> Moments:
    """Solve m[t] = means[t] + G[t] m[t + 1] and P[t] = covariances[t] + G[t] P[t + 1] G[t]ᵀ, from zeros at the end."""

    def combine(later: Elements, earlier: Elements) -> Elements:
        gain, mean, covariance = earlier
        return gain @ later[0], mean + gain @ later[1], covariance + gain @ later[2] @ gain.mT

    results = scan_elements(combine, [x.flip(1) for x in (gains, means, covariances)])
    return Moments(results[1].flip(1), results[2].flip(1))


def compute_backward_kernel(root: Tensor, propagated_root: Tensor, noise_root: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gain and the covariance of x = `root` ε given x′ = `propagated_root` ε + `noise_root` ε′.

    The covariance is a sum of squares, so no cancellation can make it indefinite.
    """
    next_root = torch.cat([propagated_root, noise_root.expand(*root.shape[:-1], -1)], -1)
    root = torch.nn.functional.pad(root, (0, noise_root.shape[-1]))
    scales = next_root.norm(dim=-1, keepdim=True)
    scales = scales.where(scales > 0, 1.0)
    gains = root @ torch.linalg.pinv(next_root / scales, rtol=1e-7) / scales.mT
    residual_root = root - gains @ next_root
    return gains, residual_root @ residual_root.mT
