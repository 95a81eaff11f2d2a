"""Records the tensor operations of a function as straight-line Python, without Pyro's handlers or autograd.

`make_fx` does the same, but its first call imports TorchDynamo, which takes longer than most posteriors.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
_IDENTITIES = (aten.detach.default, aten.alias.default, aten.lift_fresh.default)
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.expand.default)


class UnrecordableError(Exception):
    """The operations depend on the values of the inputs, or are random."""


@dataclass(frozen=True)
class _Statement:
    code: str
    outputs: frozenset[str]
    inputs: frozenset[str]
    has_side_effect: bool


class Recorder(TorchDispatchMode):
    """Whatever does not depend on `inputs` is evaluated once, and becomes a constant."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._input_names = [f"x{index}" for index in range(len(inputs))]
        # The tensors stay referenced, so that their ids stay unique.
        self._variables = {id(x): (name, x) for name, x in zip(self._input_names, inputs, strict=True)}
        self._constants: dict[str, Any] = {}
        self._statements: list[_Statement] = []
        self._constant_storages: set[int] = set()
        self._buffer_storages: set[int] = set()
        self.num_values = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded in operator.tags:
            raise UnrecordableError(f"{operator} is random")
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        inputs = frozenset(self._variables[id(x)][0] for x in tensors if id(x) in self._variables)
        if self._buffer_storages and any(
            id(x) not in self._variables and x.untyped_storage().data_ptr() in self._buffer_storages for x in tensors
        ):
            raise UnrecordableError(f"{operator} reads a constant view of a buffer that was written since")
        is_mutation = operator._schema.is_mutable
        if is_mutation and tensors[0].untyped_storage().data_ptr() in self._constant_storages and tensors[0].numel():
            raise UnrecordableError(f"{operator} changes a constant that was already used")
        if not inputs or operator.overloadpacket in (aten.ones_like, aten.zeros_like, aten.new_zeros, aten.new_ones):
            return operator(*args, **kwargs)
        if is_mutation and id(tensors[0]) not in self._variables:
            if tensors[0]._is_view():
                raise UnrecordableError(f"{operator} writes to a view of a constant")
            # A buffer starts from its present contents in each call.
            initial = self._format(tensors[0].clone())
            name = self._declare(tensors[0])
            self._statements.append(_Statement(f"{name} = {initial}.clone()", frozenset([name]), frozenset(), False))
            self._buffer_storages.add(tensors[0].untyped_storage().data_ptr())
            inputs |= {name}
        arguments = [*map(self._format, args), *(f"{key}={self._format(value)}" for key, value in kwargs.items())]
        result = operator(*args, **kwargs)
        outputs = list(result) if isinstance(result, tuple | list) else [result]
        if torch.Tag.dynamic_output_shape in operator.tags and operator is not aten.index.Tensor:
            raise UnrecordableError(f"the shape of {operator} depends on values")
        if not all(x is None or isinstance(x, Tensor) for x in outputs):
            raise UnrecordableError(f"{operator} returns a Python value")
        if operator in _IDENTITIES or (operator in _RESHAPES and result.shape == args[0].shape):
            self._variables[id(result)] = arguments[0], result
            return result
        names = ["_" if x is None else self._declare(x) for x in outputs]
        self.num_values += sum(x.numel() for x in outputs if x is not None and not operator.is_view)
        target = "".join(f"{name}, " for name in names) if isinstance(result, tuple | list) else names[0]
        code = f"{target} = {self._format(operator)}({', '.join(arguments)})"
        self._statements.append(_Statement(code, frozenset(names), inputs, is_mutation or result is None))
        return result

    def build_function(self, outputs: Sequence[Tensor]) -> Callable[..., tuple[Tensor, ...]]:
        """Return a function of the inputs that computes `outputs` alone, and frees each value after its last use."""
        names = [self._format(x) for x in outputs]
        needed, lines = set(names), [f"return ({', '.join(names)},)"]
        for statement in reversed(self._statements):
            if statement.has_side_effect or statement.outputs & needed:
                if last_uses := statement.inputs - needed:
                    lines.append(f"del {', '.join(sorted(last_uses))}")
                lines.append(statement.code)
                needed |= statement.inputs
        namespace = dict(self._constants)
        exec("\n    ".join([f"def replay({', '.join(self._input_names)}):", *reversed(lines)]), namespace)
        return namespace["replay"]

    def _declare(self, tensor: Tensor) -> str:
        name = f"v{len(self._statements)}_{len(self._variables)}"
        self._variables[id(tensor)] = name, tensor
        return name

    def _format(self, value: Any) -> str:
        if isinstance(value, tuple | list):
            return f"[{', '.join(map(self._format, value))}]"
        if isinstance(value, Tensor):
            if id(value) in self._variables:
                return self._variables[id(value)][0]
            self._constant_storages.add(value.untyped_storage().data_ptr())
        name = f"c{len(self._constants)}"
        self._constants[name] = value
        return name
