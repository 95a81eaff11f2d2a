"""A line with Student's t errors, which outliers barely move.

pai-torch infer models/robust_regression.py:program models/example_data.json
"""

import pyro
import pyro.distributions as dist


def program(x, y=None):
    intercept = pyro.sample("intercept", dist.Normal(0.0, 10.0))
    slope = pyro.sample("slope", dist.Normal(0.0, 10.0))
    scale = pyro.sample("scale", dist.HalfNormal(2.0))
    degrees_of_freedom = 2 + pyro.sample("tail", dist.Gamma(2.0, 0.1))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.StudentT(degrees_of_freedom, intercept + slope * x, scale), obs=y)
