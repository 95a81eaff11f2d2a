"""The posteriordb models, written once for Pyro and for NumPyro, whose modules are passed in."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

MODEL_NAMES = ("eight_schools", "kidiq", "kilpisjarvi_mod", "sblrc", "wells")


def read_record(data_directory: Path, name: str) -> dict[str, Any]:
    """Return the "data" and the "reference" moments. `wells` has no reference."""
    if name != "wells":
        return json.loads((data_directory / "posteriordb" / f"{name}.json").read_bytes())
    table = np.genfromtxt(data_directory / "posteriordb" / "wells.csv", delimiter=",", names=True)
    features = [np.ones(len(table)), table["educ"] / 4, table["assoc"], table["dist"] / 100, table["arsenic"]]
    return {"data": {"X": np.column_stack(features), "y": table["switched"]}, "reference": {}}


def build_program(name: str, values: dict[str, Any], ppl: Any, dist: Any, convert: Callable) -> Callable[[], None]:
    data = {key: convert(np.asarray(value, dtype=float)) for key, value in values.items()}

    def observe_rows(distribution: Any, key: str = "y") -> None:
        with ppl.plate("rows", len(data[key])):
            ppl.sample("y", distribution, obs=data[key])

    def run_eight_schools() -> None:
        mu, tau = ppl.sample("mu", dist.Normal(0.0, 5.0)), ppl.sample("tau", dist.HalfCauchy(5.0))
        offsets = ppl.sample("offsets", dist.Normal(0.0, 1.0).expand([8]).to_event(1))
        observe_rows(dist.Normal(ppl.deterministic("theta", mu + tau * offsets), data["sigma"]))

    def run_kidiq() -> None:
        beta = ppl.sample("beta", dist.Normal(0.0, 1.0).expand([2]).to_event(1).mask(False))
        sigma = ppl.sample("sigma", dist.HalfCauchy(2.5))
        observe_rows(dist.Normal(beta[0] + beta[1] * data["mom_iq"], sigma), "kid_score")

    def run_kilpisjarvi_mod() -> None:
        alpha = ppl.sample("alpha", dist.Normal(data["pmualpha"], data["psalpha"]))
        beta = ppl.sample("beta", dist.Normal(data["pmubeta"], data["psbeta"]))
        observe_rows(dist.Normal(alpha + beta * data["x"], ppl.sample("sigma", dist.HalfNormal(1.0).mask(False))))

    def run_sblrc() -> None:
        beta = ppl.sample("beta", dist.Normal(0.0, 10.0).expand([5]).to_event(1))
        observe_rows(dist.Normal(data["X"] @ beta, ppl.sample("sigma", dist.HalfNormal(10.0))))

    def run_wells() -> None:
        beta = ppl.sample("beta", dist.Normal(0.0, 5.0).expand([5]).to_event(1))
        observe_rows(dist.Bernoulli(logits=data["X"] @ beta))

    programs = run_eight_schools, run_kidiq, run_kilpisjarvi_mod, run_sblrc, run_wells
    return programs[MODEL_NAMES.index(name)]


def measure_errors(samples: dict[str, np.ndarray], reference: dict[str, dict[str, float]]) -> tuple[float, float]:
    """Return the largest error of a mean in reference deviations, and the largest relative error of a deviation."""
    errors = [(0.0, 0.0)]
    for key, moments in reference.items():
        site, _, index = key.removesuffix("]").partition("[")
        values = samples[site][..., int(index) - 1] if index else samples[site]
        errors.append((abs(values.mean() - moments["mean"]) / moments["sd"], abs(values.std() / moments["sd"] - 1)))
    return tuple(np.max(errors, 0).tolist())
