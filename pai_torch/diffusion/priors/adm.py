"""Loading of guided-diffusion (ADM) state dicts.

Dhariwal and Nichol, "Diffusion Models Beat GANs on Image Synthesis", 2021.
"""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from pai_torch.core.devices import resolve_device
from pai_torch.core.errors import InputError
from pai_torch.core.validation import check_choice, check_count
from pai_torch.diffusion.priors.adm_network import ADMArchitecture, ADMNetwork
from pai_torch.diffusion.priors.ddpm import DDPMPrior
from pai_torch.diffusion.priors.schedule import NoiseSchedule

# ffhq_10m.pt; then 256x256_diffusion_uncond.pt and the LSUN checkpoints. All have the same settings.
_PUBLISHED_ARCHITECTURES = frozenset(
    ADMArchitecture(
        num_input_channels=3,
        num_output_channels=6,
        num_base_channels=num_base_channels,
        level_channels=tuple(multiplier * num_base_channels for multiplier in (1, 1, 2, 2, 4, 4)),
        num_residual_blocks=num_residual_blocks,
        attention_levels=attention_levels,
        has_residual_resampling=True,
        has_scale_shift_norm=True,
    )
    for num_base_channels, num_residual_blocks, attention_levels in ((128, 1, (4,)), (256, 2, (3, 4, 5)))
)


def load_adm_prior(
    path: str | os.PathLike[str],
    *,
    device: str | torch.device = "auto",
    image_size: int | None = None,
    num_heads: int | None = None,
    num_head_channels: int | None = None,
    attention_order: Literal["legacy", "new"] | None = None,
    noise_schedule: Literal["linear", "cosine"] | NoiseSchedule | None = None,
    prediction_type: str | None = None,
) -> DDPMPrior:
    """Load an unconditional guided-diffusion state dict, whose keys and shapes determine the architecture.

    The file does not record the settings below. For the architectures of the published 256-pixel checkpoints
    they default to the published values; for any other architecture they are required.

    Args:
        path: A `.pt` file, which is read with `weights_only=True`.
        image_size: The side of the training images, in pixels. Published: 256.
        num_heads: The number of heads in each attention layer, as an alternative to `num_head_channels`.
        num_head_channels: The number of channels in each attention head. Published: 64.
        attention_order: "new" if trained with `use_new_attention_order`. Published: "legacy".
        noise_schedule: "linear" or "cosine" with 1,000 timesteps, or any other schedule. Published: "linear".
        prediction_type: "sample" if trained with `predict_xstart`. Published: "epsilon".
    """
    device = resolve_device(device)
    for name, count in (("image_size", image_size), ("num_heads", num_heads), ("num_head_channels", num_head_channels)):
        if count is not None:
            check_count(count, name)
    if num_heads and num_head_channels:
        raise InputError(f"pass num_heads or num_head_channels, not both; got {num_heads} and {num_head_channels}")
    if attention_order is not None:
        check_choice(attention_order, ("legacy", "new"), "attention_order")
    schedule = _build_schedule("linear" if noise_schedule is None else noise_schedule)

    try:
        state_dict = _read_state_dict(Path(path).expanduser())
        _check_model_type(state_dict)
        architecture = ADMArchitecture.from_state_dict(state_dict)
        network = ADMNetwork(architecture)
        network.check_state_dict(state_dict)
        _check_channels(architecture)
        settings = {
            "image_size": image_size,
            "num_heads or num_head_channels": num_heads or num_head_channels,
            "attention_order": attention_order,
            "noise_schedule": noise_schedule,
            "prediction_type": prediction_type,
        }
        missing_names = [name for name, value in settings.items() if value is None]
        if missing_names and architecture not in _PUBLISHED_ARCHITECTURES:
            raise InputError(
                f"its architecture is not that of a published 256-pixel checkpoint, and a state dict does not record "
                f"these settings, so pass them to load_adm_prior: {', '.join(missing_names)}"
            )
        image_size = image_size or 256
        if image_size % (stride := 2 ** (len(architecture.level_channels) - 1)):
            raise InputError(f"image_size must be a multiple of the network's stride {stride}, got {image_size}")
        network.load_weights(
            state_dict,
            num_heads=num_heads,
            num_head_channels=None if num_heads else num_head_channels or 64,
            attention_order=attention_order or "legacy",
        )
    except InputError as error:
        raise InputError(f"cannot load prior {path} as a guided-diffusion checkpoint: {error}") from error
    return DDPMPrior(
        network,
        (architecture.num_input_channels, image_size, image_size),
        schedule,
        prediction_type="epsilon" if prediction_type is None else prediction_type,
        device=device,
    )


def _read_state_dict(path: Path) -> Mapping[str, Tensor]:
    if not path.is_file():
        raise InputError("the file does not exist")
    try:
        state_dict = torch.load(path, map_location="cpu", weights_only=True)
    except (MemoryError, PermissionError) as error:
        raise InputError(f"reading the file raised {type(error).__name__}") from error
    except Exception as error:
        # On a corrupt file, the unpickler raises exceptions of many types, such as KeyError and IndexError.
        raise InputError(
            "the file is truncated, is not from torch.save, or holds objects other than tensors"
        ) from error
    if not isinstance(state_dict, Mapping):
        raise InputError(f"the file holds a {type(state_dict).__name__}, expected a state dict")
    for key, value in state_dict.items():
        if not (isinstance(key, str) and key.isprintable() and isinstance(value, Tensor) and value.is_floating_point()):
            raise InputError(f"key {key!r} is not a parameter name with a floating-point tensor")
    return state_dict


def _check_model_type(state_dict: Mapping[str, Tensor]) -> None:
    """Raise an InputError for the related models that share ADM's key names."""
    for key in state_dict:
        if key.startswith(("first_stage_model.", "cond_stage_model.")) or ".transformer_blocks." in key:
            raise InputError(f"it is a latent or text-conditioned model (key {key}); a pixel-space model is needed")
    # The published upsamplers are class-conditional too, so this check comes first.
    if (weight := state_dict.get("input_blocks.0.0.weight")) is not None and weight.shape[1:2] == (6,):
        raise InputError("it is a super-resolution model (6 input channels); an unconditional model is needed")
    if "label_emb.weight" in state_dict:
        raise InputError("it is class-conditional (key label_emb.weight); an unconditional model is needed")
    if weight is not None and not any(key.startswith("output_blocks.") for key in state_dict):
        raise InputError("it is a classifier (no output_blocks keys); a diffusion model is needed")


def _check_channels(architecture: ADMArchitecture) -> None:
    num_inputs, num_outputs = architecture.num_input_channels, architecture.num_output_channels
    if num_outputs not in (num_inputs, 2 * num_inputs):
        raise InputError(
            f"key out.2.weight has {num_outputs} output channels for {num_inputs} input channels, expected "
            f"{num_inputs} or {2 * num_inputs}; an unconditional model is needed"
        )


def _build_schedule(noise_schedule: str | NoiseSchedule) -> NoiseSchedule:
    match noise_schedule:
        case NoiseSchedule():
            return noise_schedule
        case "linear":
            return NoiseSchedule.build_linear()
        case "cosine":
            # Nichol and Dhariwal (2021): ᾱ(t) ∝ cos²(π/2 · (t + 0.008)/1.008), with β at most 0.999.
            times = torch.linspace(0, 1, 1001, dtype=torch.float64)
            alpha_bars = (math.pi / 2 * (times + 0.008) / 1.008).cos().square()
            return NoiseSchedule.from_alpha_bars((alpha_bars[1:] / alpha_bars[:-1]).clamp(min=0.001).cumprod(0))
    raise InputError(f"noise_schedule must be linear, cosine or a NoiseSchedule, got {noise_schedule!r}")
