"""A user's `torch.nn.Module` as a batched network."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pai_torch.core.errors import InputError
from pai_torch.core.seeding import draw_seed, seed_global_generators
from pai_torch.nn.base import ForwardOptions, Network

_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
_CHANNEL_DROPOUTS = nn.Dropout1d, nn.Dropout2d, nn.Dropout3d
_STATISTIC_NAMES = "running_mean", "running_var"


def map_first_axis(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Use `vmap`, or a loop for layers that it does not support, such as recurrent ones."""
    try:
        return torch.vmap(function, randomness="different")(*tensors)
    except RuntimeError:
        return torch.stack([function(*items) for items in zip(*tensors, strict=True)])


class ModuleNetwork(Network):
    """The weights are the trainable parameters of a copy of `module`, which is left unchanged.

    The first member starts from the module's parameters. The others have new ones, in the last layer alone if it
    `is_pretrained`. Dropout replaces that of the module's dropout layers. If it has none, dropout applies to the
    inputs of each linear or convolutional layer after the first.
    """

    def __init__(self, module: nn.Module, *, is_pretrained: bool = False, has_constant_output: bool = False) -> None:
        try:
            self.module, self._is_pretrained = copy.deepcopy(module).float().cpu().eval(), is_pretrained
        except RuntimeError as error:
            raise InputError(f"network cannot be copied: {error}") from error
        if any(map(nn.parameter.is_lazy, self.module.parameters())):
            raise InputError("network has lazy layers; call it on one batch first")
        parameters = {name: x for name, x in self.module.named_parameters() if x.requires_grad}
        if not parameters:
            raise InputError("network has no trainable parameter")
        self._names, self._initial = list(parameters), _flatten(list(parameters.values()))
        statistics = {name: x for name, x in self.module.named_buffers() if name.endswith(_STATISTIC_NAMES)}
        self._statistic_sizes = {name: len(x) for name, x in statistics.items()}
        self._statistics = _flatten(list(statistics.values()))
        # A frozen normalization layer of a pretrained network keeps its statistics.
        self._frozen_layers = [
            x
            for x in self.module.modules()
            if is_pretrained and hasattr(x, "running_mean") and not any(p.requires_grad for p in x.parameters())
        ]
        self._is_recurrent = any(isinstance(x, nn.RNNBase) for x in self.module.modules())
        # A subclass, such as the projection of an attention layer, may never be called.
        self._layers = {name: x for name, x in self.module.named_modules() if type(x) in (nn.Linear, *_CONVOLUTIONS)}
        self._dropouts = [x for x in self.module.modules() if isinstance(x, (nn.Dropout, *_CHANNEL_DROPOUTS))]
        super().__init__([tuple(x.shape) for x in parameters.values()], has_constant_output)

    def get_fixed_state(self) -> dict[str, Tensor]:
        """Return the frozen parameters and the buffers, which all members share."""
        return {name: x for name, x in self.module.state_dict().items() if name not in self._names}

    def returns_probabilities(self, inputs: Tensor) -> bool:
        """Return whether the last operation on `inputs`, apart from a change of shape, is a sigmoid or a softmax."""
        with torch.enable_grad():
            node = self.module(inputs[0]).grad_fn
        while node and node.name().startswith(("View", "Squeeze", "Unsqueeze", "Reshape")):
            node = node.next_functions[0][0]
        return node is not None and node.name().startswith(("Sigmoid", "Softmax"))

    def initialize_statistics(self, num_members: int) -> Tensor:
        return self._statistics.repeat(num_members, 1)

    def _apply(
        self, parameters: Sequence[Tensor], variances: Sequence[Tensor] | None, inputs: Tensor, options: ForwardOptions
    ) -> Tensor:
        if next(self.module.parameters()).device != inputs.device:
            self.module.to(inputs.device)
        self.module.train(options.is_training)
        for layer in self._frozen_layers:
            layer.eval()
        inputs = (inputs.float() if inputs.is_floating_point() else inputs).expand(
            len(parameters[0]), *inputs.shape[1:]
        )
        parameters = [x.float() for x in parameters]
        # On a CPU, vmap makes convolutions slower, and it loses updates of running statistics.
        is_batched = inputs.ndim <= 3 and not (self._statistic_sizes or variances) and options.dropout_rates is None
        if is_batched and len(inputs) > 1:
            return map_first_axis(
                lambda x, *y: self._call(dict(zip(self._names, y, strict=True)), x), inputs, *parameters
            )
        outputs = []
        for member, (member_inputs, *values) in enumerate(zip(inputs, *parameters, strict=True)):
            state = dict(zip(self._names, values, strict=True))
            statistics = (
                self._statistics if options.statistics is None else options.statistics[member % len(options.statistics)]
            )
            parts = statistics.to(values[0]).split(list(self._statistic_sizes.values()))
            state |= {name: x.clone() for name, x in zip(self._statistic_sizes, parts, strict=True)}
            with ExitStack() as hooks:
                if variances:
                    named = {name: x[member] for name, x in zip(self._names, variances, strict=True)}
                    self._add_weight_noise(hooks, state, named, options)
                if options.dropout_rates is not None:
                    hooks.enter_context(self._apply_dropout(options.dropout_rates[member], options))
                outputs.append(self._call(state, member_inputs))
            if options.is_training:
                statistics.copy_(_flatten([state[name] for name in self._statistic_sizes]))
        return torch.stack(outputs)

    def _call(self, state: dict[str, Tensor], inputs: Tensor) -> Tensor:
        # cuDNN has no gradient of a recurrent layer in evaluation mode, and its TF32 is too coarse for differences.
        is_exact = inputs.is_cuda and not self.module.training
        with torch.backends.cudnn.flags(not self._is_recurrent, allow_tf32=False) if is_exact else nullcontext():
            return torch.func.functional_call(self.module, state, inputs).reshape(len(inputs), -1)

    def _add_weight_noise(
        self, hooks: ExitStack, state: dict[str, Tensor], variances: dict[str, Tensor], options: ForwardOptions
    ) -> None:
        """Reparameterize linear and convolutional layers locally, and sample the other parameters."""

        def add_noise(weight: Tensor, bias: Tensor | None, layer: Any, inputs: Any, means: Tensor) -> Tensor:
            forward = nn.functional.linear if isinstance(layer, nn.Linear) else layer._conv_forward
            return means + (forward(inputs[0].square(), weight, bias) + 1e-16).sqrt() * options.sample_normal(means)

        for name, layer in self._layers.items():
            weight, bias = (f"{name}.{key}".lstrip(".") for key in ("weight", "bias"))
            if weight in variances:
                hook = partial(add_noise, variances.pop(weight), variances.pop(bias, None))
                hooks.enter_context(layer.register_forward_hook(hook))
        for name, variance in variances.items():
            state[name] = state[name] + variance.sqrt() * options.sample_normal(variance)

    @contextmanager
    def _apply_dropout(self, rate: Tensor, options: ForwardOptions) -> Iterator[None]:
        def drop_inputs(layer: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            shape = list(inputs[0].shape)
            if isinstance(layer, _CHANNEL_DROPOUTS + _CONVOLUTIONS):
                shape[2:] = [1] * len(shape[2:])
            # In a sequence, the rows can be on the first or on the second axis.
            num_shared_axes = 0 if options.is_training else 2 if len(shape) == 3 and shape[2] > 1 else 1
            shape[:num_shared_axes] = [1] * num_shared_axes
            return options.drop_units(inputs[0], rate, shape)

        layers = list(self._layers.values())
        if not (self._dropouts or layers):
            raise InputError("MC dropout needs a dropout, linear or convolutional layer in the network")
        with ExitStack() as hooks:
            for layer in self._dropouts or layers[1:] or layers:
                hooks.enter_context(layer.eval().register_forward_pre_hook(drop_inputs))
            yield

    def _initialize_weights(self, num_members: int, generator: torch.Generator) -> Tensor:
        members = [self._initial]
        for _ in range(num_members - 1):
            module = copy.deepcopy(self.module).cpu()
            layers = [x for x in module.modules() if any(p.requires_grad for p in x.parameters(recurse=False))]
            with seed_global_generators(draw_seed(generator)):
                for layer in layers[-1:] if self._is_pretrained else layers:
                    _renew_parameters(layer)
            members.append(_flatten([module.get_parameter(name) for name in self._names]))
        return torch.stack(members)

    def _build_prior(self) -> tuple[Tensor, Tensor]:
        """The prior is centered on pretrained weights, and on the unit gains of normalization layers."""
        means, stds = [], []
        for parameter in map(self.module.get_parameter, self._names):
            is_matrix = parameter.ndim > 1
            means.append(parameter if self._is_pretrained or (parameter == 1).all() else torch.zeros_like(parameter))
            stds.append(torch.full_like(parameter, math.sqrt(2 / parameter[0].numel()) if is_matrix else 1.0))
        return _flatten(means).cpu(), _flatten(stds).cpu()


def _renew_parameters(layer: Any) -> None:
    """A layer with no initializer of its own gets noise as large as its values' spread."""
    if hasattr(layer, "reset_parameters"):
        layer.reset_parameters()
        return
    for parameter in layer.parameters(recurse=False):
        values = parameter.detach()
        values.add_(torch.randn_like(values), alpha=float(values.std(correction=0)) or 0.02)


def _flatten(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([x.detach().flatten() for x in tensors] or [torch.zeros(0, dtype=torch.float32)])
