"""Loading of diffusers DDPM checkpoints from a directory or from the Hugging Face Hub."""

__lazy_modules__ = ["diffusers", "pai_torch.diffusion.priors.adm"]

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import diffusers
import huggingface_hub
import torch
from huggingface_hub import constants
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]
from torch import Tensor, nn

from pai_torch.core.devices import resolve_device
from pai_torch.core.errors import InputError
from pai_torch.diffusion.covariance import build_natural_image_covariance
from pai_torch.diffusion.priors.adm import load_adm_prior
from pai_torch.diffusion.priors.ddpm import DDPMPrior
from pai_torch.diffusion.priors.moments import MOMENTS_FILE_NAME, read_moments
from pai_torch.diffusion.priors.schedule import NoiseSchedule

DEFAULT_PRIOR = "google/ddpm-cifar10-32"
_MAX_TIMEOUT_SECONDS = 2**31 // 1000
_WEIGHT_FILES = ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin")


def load_prior(name: str | os.PathLike[str] = DEFAULT_PRIOR, *, device: str | torch.device = "auto") -> DDPMPrior:
    """Load a pretrained unconditional, pixel-space diffusion model as a prior over images in [0, 1].

    Args:
        name: A Hugging Face Hub name, which is downloaded unless it is cached; the directory of a diffusers checkpoint,
            such as the output of `train_prior`; or a guided-diffusion (ADM) `.pt` file with a published architecture.
        device: "auto" is CUDA or MPS if available, and otherwise the CPU.

    Raises:
        InputError: If the checkpoint cannot be found or downloaded, its weights do not match its architecture, or it
            is a latent or conditional model.
    """
    device = resolve_device(device)
    if Path(name).expanduser().is_file():
        return load_adm_prior(Path(name).expanduser(), device=device)
    unet, scheduler, unet_directory = load_unet(name)
    shape = get_image_shape(unet)
    # The spectrum was measured on this checkpoint's training data, so its scale needs no fitting.
    mean, covariance = None, build_natural_image_covariance(shape) if name == DEFAULT_PRIOR else None
    if (unet_directory / MOMENTS_FILE_NAME).exists():
        mean, covariance = read_moments(unet_directory / MOMENTS_FILE_NAME, shape)
    return DDPMPrior(
        _DiffusersNetwork(unet),
        shape,
        NoiseSchedule.from_alpha_bars(scheduler.alphas_cumprod),
        prediction_type=scheduler.config.prediction_type,
        mean=mean,
        covariance=covariance,
        device=device,
    )


def load_unet(name: str | os.PathLike[str]) -> tuple[Any, Any, Path]:
    """Return the checkpoint's UNet2DModel, its DDPMScheduler and the directory of its weights."""
    unet_directory, _, scheduler_config = _read_configs(find_checkpoint(name), name)
    weight_file = _find_weight_file(unet_directory)
    if weight_file is None:
        raise InputError(f"prior {name} has no {' or '.join(_WEIGHT_FILES)}")
    try:
        # diffusers reads a .bin file with weights_only=True.
        unet, loading_info = diffusers.UNet2DModel.from_pretrained(
            unet_directory,
            use_safetensors=weight_file.suffix == ".safetensors",
            low_cpu_mem_usage=False,
            output_loading_info=True,
        )
        scheduler = diffusers.DDPMScheduler.from_config(scheduler_config)
    except (NotImplementedError, OSError, RuntimeError, ValueError) as error:
        raise InputError(f"cannot load prior {name}: {' '.join(str(error).split())[:300]}") from error
    if mismatched_keys := [*loading_info["missing_keys"], *loading_info["unexpected_keys"]]:
        raise InputError(f"the weights of prior {name} do not match its config.json, first at {mismatched_keys[0]}")
    return unet, scheduler, unet_directory


def get_image_shape(unet: Any) -> tuple[int, int, int]:
    size = unet.config.sample_size
    height, width = (size, size) if isinstance(size, int) else size
    return unet.config.in_channels, height, width


def find_checkpoint(name: str | os.PathLike[str]) -> Path:
    """Return the checkpoint's directory. A Hub checkpoint is downloaded unless it is in the cache."""
    if Path(name).expanduser().is_dir():
        return Path(name).expanduser()
    if not isinstance(name, str):
        raise InputError(f"prior directory {name} does not exist")
    not_found_message = f"prior {name} is neither a directory nor a model that the Hugging Face Hub serves"
    with suppress(HFValidationError, InputError, LocalEntryNotFoundError):
        directory = Path(huggingface_hub.snapshot_download(name, allow_patterns="*.json", local_files_only=True))
        if _find_weight_file(_read_configs(directory, name)[0]):
            return directory
    try:
        directory = _download_files(name, ["*.json", f"*{MOMENTS_FILE_NAME}"])
        # The configuration comes first, so that an unsupported model is refused before its weights are downloaded.
        unet_directory = _read_configs(directory, name)[0]
        for file_name in _WEIGHT_FILES:
            if not _find_weight_file(unet_directory):
                pattern = (unet_directory / file_name).relative_to(directory).as_posix()
                _download_files(name, [pattern], revision=directory.name)
    except HfHubHTTPError as error:
        if (status_code := error.response.status_code) not in (401, 403, 404):
            raise InputError(f"the Hugging Face Hub answered {status_code} for prior {name}; try again") from error
        raise InputError(not_found_message) from error
    except HFValidationError as error:
        raise InputError(not_found_message) from error
    except (OSError, httpx.TransportError) as error:
        raise InputError(
            f"prior {name} is not cached, and it could not be downloaded from the Hugging Face Hub: connect to the "
            f"network, or pass the directory of a checkpoint as the prior"
        ) from error
    return directory


def _download_files(name: str, patterns: list[str], revision: str | None = None) -> Path:
    # The environment's value overrides the argument, and httpcore2 2.19 raises OverflowError above 2³¹ milliseconds.
    timeout = constants.HF_HUB_ETAG_TIMEOUT
    constants.HF_HUB_ETAG_TIMEOUT = min(timeout, _MAX_TIMEOUT_SECONDS)
    try:
        return Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=patterns))
    finally:
        constants.HF_HUB_ETAG_TIMEOUT = timeout


def _find_weight_file(unet_directory: Path) -> Path | None:
    return next((unet_directory / name for name in _WEIGHT_FILES if (unet_directory / name).is_file()), None)


def _read_configs(directory: Path, name: object) -> tuple[Path, dict[str, Any], dict[str, Any]]:
    """Return the U-Net's directory, its configuration and the scheduler's, for a supported model."""

    def read_config(subdirectory: str, file_name: str) -> tuple[Path, dict[str, Any]]:
        path = (directory / subdirectory if (directory / subdirectory).is_dir() else directory) / file_name
        try:
            return path.parent, dict(json.loads(path.read_bytes()))
        except (OSError, TypeError, ValueError) as error:
            raise InputError(f"prior {name} is not a diffusers checkpoint: it has no valid {file_name}") from error

    if any((directory / component).is_dir() for component in ("vae", "vqvae", "text_encoder")):
        raise InputError(f"prior {name} is a latent or text-conditioned model; an unconditional pixel model is needed")
    unet_directory, config = read_config("unet", "config.json")
    if (class_name := config.get("_class_name")) != "UNet2DModel":
        raise InputError(f"prior {name} is a {class_name}; an unconditional pixel-space UNet2DModel is needed")
    if config.get("num_class_embeds") or config.get("class_embed_type"):
        raise InputError(f"prior {name} is class-conditioned; an unconditional model is needed")
    if config.get("out_channels", 3) not in (config.get("in_channels", 3), 2 * config.get("in_channels", 3)):
        raise InputError(
            f"prior {name} has {config['in_channels']} input channels for {config['out_channels']} outputs"
        )
    if not config.get("sample_size"):
        raise InputError(f"the config.json of prior {name} has no sample_size")
    _, scheduler_config = read_config("scheduler", "scheduler_config.json")
    if config.get("time_embedding_type") == "fourier" or not {"beta_schedule", "trained_betas"} & set(scheduler_config):
        raise InputError(f"prior {name} uses {scheduler_config.get('_class_name')}, which has no DDPM noise schedule")
    return unet_directory, config, scheduler_config


class _DiffusersNetwork(nn.Module):
    def __init__(self, unet: Any) -> None:
        super().__init__()
        self.unet = unet

    def forward(self, images: Tensor, timesteps: Tensor) -> Tensor:
        if self.unet.config.time_embedding_type == "learned":
            timesteps = timesteps.round().long()
        output: Tensor = self.unet(images, timesteps, return_dict=False)[0]
        return output
