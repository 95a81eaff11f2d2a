"""The log density and its gradient for a batch of positions, by the fastest way that the program allows."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from pai_torch.core.errors import InputError
from pai_torch.inference.density import ProgramDensity
from pai_torch.inference.program import SiteHandler, report_program_errors
from pai_torch.inference.recording import Recorder, UnrecordableError

type Function = Callable[..., tuple[Tensor, ...]]

_MAX_NUM_BATCH_VALUES = 2**23
_MAX_CHUNK_SIZE = 1024


class Target:
    """Positions are (batch, size) in float64. Where the density is undefined, it is −∞ with a zero gradient.

    `rows` has one index tensor for each subsampled plate. Without it, all rows count.
    """

    def __init__(self, density: ProgramDensity) -> None:
        self.density, self.size, self.device = density, density.size, density.program.device
        self._functions: dict[tuple[int, bool], dict[str, Function]] = {}
        # The count of intermediate values for one position: a measure of time and of memory.
        self.cost, self.is_vectorized = 10_000, not density.structure.discrete_supports
        if self.is_vectorized:
            try:
                self._record(torch.full((2, self.size), 0.1, dtype=torch.float64, device=self.device), ())
            except (RuntimeError, ValueError, TypeError, IndexError, AssertionError):
                self.is_vectorized = False

    def evaluate(self, positions: Tensor, rows: Sequence[Tensor] = ()) -> tuple[Tensor, Tensor]:
        values, gradients = self._call("both", positions, rows)
        is_finite = (values + gradients.sum(1)).isfinite()
        return values.where(is_finite, -torch.inf), gradients.where(is_finite[:, None], 0.0)

    def compute_values(self, positions: Tensor) -> Tensor:
        return self._call("values", positions, ())[0].nan_to_num(-torch.inf, -torch.inf, -torch.inf)

    def compute_gradients(self, positions: Tensor, rows: Sequence[Tensor] = ()) -> Tensor:
        """The gradients may be NaN."""
        return self._call("gradients", positions, rows)[0]

    def sample_rows(self, generator: torch.Generator) -> list[Tensor]:
        plates = self.density.structure.subsampled_plates.values()
        return [torch.randint(size, (count,), generator=generator, device=self.device) for size, count in plates]

    def draw_starting_points(self, num_points: int, generator: torch.Generator) -> Tensor:
        """Return dispersed points with a finite density, near the center of the prior and at most ±2 from it."""
        center, radius = self._prior_range
        points, is_valid = center.repeat(num_points, 1), torch.zeros(num_points, dtype=torch.bool, device=self.device)
        for scale in (1, 1, 1, 0.3, 0.1, 3, 10, 0.01, 100):
            uniform = torch.rand(points.shape, generator=generator, dtype=torch.float64, device=self.device)
            points = points.where(is_valid[:, None], center + scale * radius * (2 * uniform - 1))
            values = self.evaluate(points)[0]
            if (is_valid := values.isfinite()).all():
                break
        if not is_valid.any():
            name = self.density.explain_failure(center)
            subject = "gradient of the log density" if name is None else f"log density of site {name!r}"
            raise InputError(f"the {subject} is not finite at any starting point; check its data and its support")
        valid = points[is_valid]
        # Without validation, an observation outside its support can have a finite density.
        self.density.explain_failure(valid[0])
        # A recording holds the random numbers of NumPy or Python as constants, so the program itself runs here.
        # Rounding alone can make it differ from the batch, so further runs decide.
        value = self.density.compute_log_density(valid[0])
        is_reproduced = self.is_vectorized and value.isclose(values[is_valid][0], 1e-9)
        repeated = (self.density.compute_log_density(valid[0]) for _ in range(2))
        if not (is_reproduced or all(x.isclose(value, 1e-6, equal_nan=True) for x in repeated)):
            raise InputError("the program uses random numbers outside pyro.sample, so it has no fixed density")
        return valid[torch.arange(num_points) % len(valid)]

    @cached_property
    def _prior_range(self) -> tuple[Tensor, Tensor]:
        """Return a center and a radius for each coordinate, from each site's prior given the earlier centers."""
        center = torch.zeros(self.size, dtype=torch.float64, device=self.device)
        radius = torch.full_like(center, 2.0)

        def visit(site: dict) -> None:  # type: ignore[type-arg]
            if (latent := self.density.structure.latents.get(site["name"])) is None:
                return
            transform = torch.distributions.biject_to(site["fn"].support)
            try:
                draws = transform.inv(site["fn"].sample((15,))).flatten(0).view(15, -1).sort(0).values
            except NotImplementedError:
                pass
            else:
                median, spread = draws[7], draws[12] - draws[2]
                center[latent.span] = median.where(median.abs() > spread, 0.0).nan_to_num(0, 0, 0)
                radius[latent.span] = spread.nan_to_num(2).clamp(1e-100, 2)
            site["value"] = transform(center[latent.span].view(latent.shape).to(torch.get_default_dtype()))

        with report_program_errors(handler := SiteHandler(visit)):
            self.density.program.run(handler)
        return center, radius

    def _call(self, outputs: str, positions: Tensor, rows: Sequence[Tensor]) -> tuple[Tensor, ...]:
        chunk_size = _MAX_CHUNK_SIZE if rows else min(_MAX_CHUNK_SIZE, max(1, _MAX_NUM_BATCH_VALUES // self.cost))
        if len(positions) > chunk_size and (self.device.type == "cpu" or len(positions) > 64 * chunk_size):
            parts = [self._call(outputs, chunk, rows) for chunk in positions.split(chunk_size)]
            return tuple(torch.cat(tensors) for tensors in zip(*parts, strict=True))
        if self.is_vectorized:
            try:
                functions = self._functions.get((len(positions), bool(rows))) or self._record(positions, rows)
                return functions[outputs](positions.contiguous(), *rows)
            except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
                # One position has a singular matrix, and the others are still valid.
                pass
        results = [self._evaluate_one(position, rows) for position in positions]
        return _select(outputs, *(torch.stack(tensors) for tensors in zip(*results, strict=True)))

    def _compute_log_density(self, position: Tensor, rows: Sequence[Tensor]) -> Tensor:
        indices = dict(zip(self.density.structure.subsampled_plates, rows, strict=False))
        return self.density.compute_log_density(position, indices)

    def _evaluate_one(self, position: Tensor, rows: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        try:
            return _differentiate(lambda x: self._compute_log_density(x, rows), position.detach().requires_grad_())
        except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
            return position.new_tensor(-torch.inf), torch.zeros_like(position)
        except InputError:
            raise
        except Exception:
            if not position.abs().sum() < 100 * len(position):
                return position.new_tensor(-torch.inf), torch.zeros_like(position)
            self.density.explain_failure(position)
            raise

    def _record(self, positions: Tensor, rows: Sequence[Tensor]) -> dict[str, Function]:
        def compute(positions: Tensor, *rows: Tensor) -> tuple[Tensor, Tensor]:
            return _differentiate(torch.vmap(lambda x: self._compute_log_density(x, rows)), positions)

        example = positions.clone(memory_format=torch.contiguous_format).requires_grad_()
        functions: dict[str, Function] = {}
        try:
            with torch.autograd.set_multithreading_enabled(False), Recorder([example, *rows]) as recorder:
                results = compute(example, *rows)
            for outputs in ("values", "gradients", "both"):
                functions[outputs] = torch.no_grad()(recorder.build_function(_select(outputs, *results)))
        except UnrecordableError:
            compute(example, *rows)
            for outputs in ("values", "gradients", "both"):
                functions[outputs] = lambda x, *rows, key=outputs: _select(
                    key, *compute(x.detach().requires_grad_(), *rows)
                )
        else:
            if not self._functions:
                self.cost = max(1, recorder.num_values // len(positions))
        self._functions[len(positions), bool(rows)] = functions
        return functions


def _differentiate(function: Callable[[Tensor], Tensor], positions: Tensor) -> tuple[Tensor, Tensor]:
    with torch.enable_grad():
        values = function(positions)
        if not values.requires_grad:
            return values, torch.zeros_like(positions)
        (gradients,) = torch.autograd.grad(values.sum(), positions, materialize_grads=True)
    return values.detach(), gradients


def _select(outputs: str, values: Tensor, gradients: Tensor) -> tuple[Tensor, ...]:
    return {"values": (values,), "gradients": (gradients,), "both": (values, gradients)}[outputs]
