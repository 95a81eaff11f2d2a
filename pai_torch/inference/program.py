"""A user's Pyro program with its arguments, and the conditions under which it runs."""

import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import pyro
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.subsample_messenger import SubsampleMessenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from pai_torch.core.devices import get_float64_device, resolve_device
from pai_torch.core.errors import InputError


class SiteHandler(Messenger):
    """Passes each sample site to `visit`, and keeps `pyro.param` from writing to the global store."""

    def __init__(self, visit: Callable[[Any], None]) -> None:
        super().__init__()
        self._visit = visit
        self.last_name: str | None = None

    def _pyro_sample(self, site: Any) -> None:
        if not site_is_subsample(site):
            self.last_name = site["name"]
            self._visit(site)

    def _pyro_param(self, site: Any) -> None:
        store = pyro.get_param_store()
        value = store[site["name"]] if site["name"] in store else site["args"][1]
        site["value"], site["done"] = value() if callable(value) else value, True


@dataclass(frozen=True)
class BoundProgram:
    """`dtype` is that of the floating-point arguments, and torch's default while the program runs."""

    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    device: torch.device
    dtype: torch.dtype = torch.float64

    def __post_init__(self) -> None:
        if not isinstance(self.args, Sequence):
            raise InputError(f"model_args must be a tuple of the program's arguments, got a {type(self.args).__name__}")

    def convert_arguments(self, **changes: Any) -> Self:
        """Return a copy with `changes`, whose arrays and data frames are tensors of its dtype on its device."""
        program = replace(self, **changes)

        def convert(value: Any) -> Any:
            value = value.to_numpy() if isinstance(value, pd.DataFrame | pd.Series) else value
            if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
                value = torch.from_numpy(value.copy())
            if not isinstance(value, Tensor):
                return value
            return value.detach().to(program.device, program.dtype if value.is_floating_point() else None)

        return replace(
            program, args=tree_map(convert, tuple(program.args)), kwargs=tree_map(convert, dict(program.kwargs))
        )

    def run(
        self,
        handler: SiteHandler,
        select_rows: Callable[[str, int, int], Tensor | None] = lambda name, size, subsample_size: None,
        *,
        validate: bool = False,
    ) -> None:
        """`select_rows` gives the indices for a plate that subsamples. With None, the plate has all rows."""
        default_dtype = torch.get_default_dtype()
        torch.set_default_dtype(self.dtype)
        try:
            with (
                nullcontext() if self.device.type == "cpu" else self.device,
                pyro.validation_enabled(validate),
                _override_subsampling(select_rows),
                handler,
                warnings.catch_warnings(),
            ):
                warnings.filterwarnings("ignore", "There is a performance drop")
                self.function(*self.args, **self.kwargs)
        finally:
            torch.set_default_dtype(default_dtype)


def bind_program(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    device: str | torch.device = "auto",
) -> BoundProgram:
    """`device="auto"` selects the device of the first tensor among the arguments, or else the CPU."""
    kwargs = dict(kwargs or {})
    if device == "auto":
        device = next((x.device for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)), "cpu")
    return BoundProgram(function, args, kwargs, get_float64_device(resolve_device(device)))


def call_with_dtype_fallback[T](function: Callable[[BoundProgram], T], program: BoundProgram) -> T:
    """Call `function` on `program` with float64 arguments, or with float32 ones if the program requires them."""
    try:
        return function(program.convert_arguments())
    except InputError as error:
        # A program that holds float32 tensors or modules of its own cannot multiply them with float64 ones.
        if not (isinstance(error.__cause__, RuntimeError) and "double" in str(error.__cause__).lower()):
            raise
        return function(program.convert_arguments(dtype=torch.float32))


@contextmanager
def report_program_errors(handler: SiteHandler) -> Iterator[None]:
    """Turn an exception of the program into an InputError that names the site and the line."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        frames = [x for x in traceback.extract_tb(error.__traceback__) if "site-packages" not in x.filename]
        lines = [
            f" (line {x.lineno}: {x.line})"
            for x in frames
            if not x.filename.startswith(__file__.removesuffix("program.py"))
        ]
        location = f"at or after site {handler.last_name!r}" if handler.last_name else "before its first site"
        cause = f"{type(error).__name__} {location}{lines[-1] if lines else ''}: {str(error)[:300]}"
        raise InputError(f"the program raised {cause}") from error


@contextmanager
def _override_subsampling(select_rows: Callable[[str, int, int], Tensor | None]) -> Iterator[None]:
    """A handler cannot change the length of a plate's subsample, since Pyro checks it against the argument."""
    original = SubsampleMessenger._subsample

    def subsample(name: str, size: Any = None, subsample_size: Any = None, indices: Any = None, *args: Any) -> Any:
        if indices is None and subsample_size is not None:
            indices = select_rows(name, size, subsample_size) if subsample_size < size else None
            subsample_size = None
        return original(name, size, subsample_size, indices, *args)

    SubsampleMessenger._subsample = staticmethod(subsample)  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        SubsampleMessenger._subsample = staticmethod(original)  # type: ignore[method-assign]
