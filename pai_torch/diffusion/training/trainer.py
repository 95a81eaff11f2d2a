"""One optimization step of a DDPM, and the checkpoint of everything that a step changes."""

import copy
import json
import math
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor, distributed, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from pai_torch.core.distributed import ProcessGroup
from pai_torch.core.errors import InputError, NonFiniteError
from pai_torch.core.seeding import derive_seed, seed_global_generators
from pai_torch.diffusion.priors.acceleration import select_dtype
from pai_torch.diffusion.training.settings import TrainingSettings
from pai_torch.io.atomic import write_atomically

# Every release must resume from each earlier version. docs/training-priors.md describes the layout.
_FORMAT_VERSION = "1"
_ADAM_STATE_NAMES = ("step", "exp_avg", "exp_avg_sq")
_MAX_NUM_WARMUP_STEPS = 500
_MAX_GRADIENT_NORM = 1.0


def compute_learning_rate_factor(step: int, num_steps: int) -> float:
    """Return a linear warmup over 5% of the steps (at most 500), times a cosine decay."""
    num_warmup_steps = min(_MAX_NUM_WARMUP_STEPS, math.ceil(num_steps / 20))
    return min(1, (step + 1) / num_warmup_steps) * (1 + math.cos(math.pi * step / num_steps)) / 2


def compute_squared_errors(network: Any, scheduler: Any, images: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
    """Return each image's mean squared error of the scheduler's `prediction_type`, for `images` in [0, 1]."""
    clean = 2 * images - 1
    targets = {"epsilon": noise, "sample": clean, "v_prediction": scheduler.get_velocity(clean, noise, timesteps)}
    noisy = scheduler.add_noise(clean, noise, timesteps).contiguous(memory_format=torch.channels_last)
    # Further output channels are a learned variance, which the sampler does not use.
    output: Tensor = network(noisy, timesteps, return_dict=False)[0][:, : images.shape[1]]
    errors: Tensor = output.float() - targets[scheduler.config.prediction_type]
    return errors.square().flatten(1).mean(1)


class Trainer:
    """Trains `unet` in place with Adam. `ema_unet` has the moving average of its weights, and `losses` each step's."""

    def __init__(self, unet: Any, scheduler: Any, settings: TrainingSettings, group: ProcessGroup) -> None:
        assert settings.learning_rate is not None
        self._scheduler, self._settings, self._group = scheduler, settings, group
        self._peak_learning_rate = settings.learning_rate
        self.dtype = select_dtype(group.device) if settings.mixed_precision else torch.float32
        self.losses: list[float] = []
        self._unet = unet.to(group.device, memory_format=torch.channels_last).train()
        self.ema_unet = copy.deepcopy(self._unet).eval().requires_grad_(False)
        self._network = nn.parallel.DistributedDataParallel(self._unet) if group.size > 1 else self._unet
        self._optimizer = torch.optim.Adam(self._unet.parameters(), foreach=group.device.type != "mps")
        self._scaler = torch.amp.GradScaler(group.device.type, enabled=self.dtype == torch.float16)

    def run_step(self, images: Tensor, noise: Tensor, timesteps: Tensor) -> None:
        """Update the weights from this process's share of a batch."""
        settings, group, step = self._settings, self._group, len(self.losses)
        batch = [tensor.to(group.device, non_blocking=True) for tensor in (images, noise, timesteps)]
        with (
            seed_global_generators(derive_seed(settings.seed, "dropout", step, group.rank), group.device),
            torch.autocast(group.device.type, self.dtype, enabled=self.dtype != torch.float32),
        ):
            loss = compute_squared_errors(self._network, self._scheduler, *batch).sum() / settings.batch_size
        # DistributedDataParallel averages the gradients of the processes, and the shares must be summed.
        self._scaler.scale(loss * group.size).backward()
        loss = loss.detach()
        if group.size > 1:
            distributed.all_reduce(loss)
        self._check_finite(loss, "the loss")

        self._scaler.unscale_(self._optimizer)
        nn.utils.clip_grad_norm_(self._unet.parameters(), _MAX_GRADIENT_NORM)
        factor = compute_learning_rate_factor(step, settings.num_steps)
        self._optimizer.param_groups[0]["lr"] = self._peak_learning_rate * factor
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        # The decay starts low, so that the average of a short run does not retain the initial weights.
        update_average = get_ema_multi_avg_fn(min(settings.ema_decay, (1 + step) / (10 + step)))
        update_average(list(self.ema_unet.parameters()), list(self._unet.parameters()), None)
        self.losses.append(float(loss))

    def save_checkpoint(self, path: Path) -> None:
        self._check_finite(nn.utils.get_total_norm(self._unet.parameters()), "the norm of the weights")
        tensors = self._get_weights() | {"losses": torch.tensor(self.losses, dtype=torch.float64)}
        for name, parameter in self._unet.named_parameters():
            if state := self._optimizer.state.get(parameter):
                tensors |= {f"optimizer/{name}/{key}": state[key] for key in _ADAM_STATE_NAMES}
        tensors |= _convert_scaler_state(self._scaler.state_dict())
        tensors = {key: value.cpu().contiguous() for key, value in tensors.items()}
        # save_file has a temporary file of its own, which a resumed run would not recognize and delete.
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(save(tensors, {"format_version": _FORMAT_VERSION}))

    def load_checkpoint(self, path: Path) -> None:
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
            tensors, version = load_file(path), metadata.get("format_version", _FORMAT_VERSION)
            if "format_version" not in metadata:
                tensors = self._migrate_unversioned(tensors, json.loads(metadata["scaler"]))
            if version == _FORMAT_VERSION:
                self._load_state(tensors)
        except (SafetensorError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"cannot resume from {path} ({error}); pass --force to start again") from error
        if version != _FORMAT_VERSION:
            raise InputError(
                f"cannot resume from {path}: it has format_version {version}, but this release supports only "
                f"{_FORMAT_VERSION}; use the release that wrote it, or a later one"
            )

    def _migrate_unversioned(self, tensors: dict[str, Tensor], scaler_state: dict[str, Any]) -> dict[str, Tensor]:
        """A file with no version keys Adam's state by parameter index, and has the scaler's state in its metadata."""
        names = [name for name, _ in self._unet.named_parameters()]
        for key in [key for key in tensors if key.startswith("optimizer/")]:
            _, index, state_name = key.split("/")
            tensors[f"optimizer/{names[int(index)]}/{state_name}"] = tensors.pop(key)
        return tensors | _convert_scaler_state(scaler_state)

    def _load_state(self, tensors: dict[str, Tensor]) -> None:
        unread_keys = set(tensors)

        def read_tensor(key: str, shape: tuple[int, ...] | None = None) -> Tensor:
            value = tensors[key]
            if shape is not None and value.shape != shape:
                raise ValueError(f"{key} has shape {tuple(value.shape)}, expected {tuple(shape)}")
            unread_keys.remove(key)
            return value

        for key, weight in self._get_weights().items():
            weight.copy_(read_tensor(key, weight.shape))
        optimizer_state = self._optimizer.state_dict()
        for index, (name, parameter) in enumerate(self._unet.named_parameters()):
            # A parameter has no state before its first update, which an overflow in float16 delays.
            if (step_key := f"optimizer/{name}/step") in unread_keys:
                # A moment gets the memory format of its parameter, as in an uninterrupted run.
                optimizer_state["state"][index] = {"step": read_tensor(step_key, ()).clone()} | {
                    key: torch.empty_like(parameter).copy_(read_tensor(f"optimizer/{name}/{key}", parameter.shape))
                    for key in _ADAM_STATE_NAMES[1:]
                }
        self._optimizer.load_state_dict(optimizer_state)
        if "scaler/scale" in unread_keys:
            scale, count = float(read_tensor("scaler/scale", ())), int(read_tensor("scaler/growth_tracker", ()))
            self._scaler.load_state_dict(self._scaler.state_dict() | {"scale": scale, "_growth_tracker": count})
        self.losses = read_tensor("losses").tolist()
        if unread_keys:
            raise ValueError(f"{min(unread_keys)} is an unexpected key")

    def _get_weights(self) -> dict[str, Tensor]:
        return {**self._unet.state_dict(prefix="unet/"), **self.ema_unet.state_dict(prefix="ema/")}

    def _check_finite(self, value: Tensor, description: str) -> None:
        if not value.isfinite():
            raise NonFiniteError(
                f"training diverged: {description} is {float(value)} after {len(self.losses)} steps in {self.dtype}; "
                f"lower learning_rate={self._peak_learning_rate:g}, or disable mixed_precision"
            )


def _convert_scaler_state(state: dict[str, Any]) -> dict[str, Tensor]:
    keys = {"scaler/scale": "scale", "scaler/growth_tracker": "_growth_tracker"}
    return {key: torch.tensor(state[name]) for key, name in keys.items() if state}
