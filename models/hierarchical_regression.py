"""Each group has its own intercept, and the groups share their strength.

pai-torch infer models/hierarchical_regression.py:program models/example_data.json
"""

import pyro
import pyro.distributions as dist


def program(x, group, y=None):
    mean = pyro.sample("mean", dist.Normal(0.0, 10.0))
    slope = pyro.sample("slope", dist.Normal(0.0, 10.0))
    group_std = pyro.sample("group_std", dist.HalfNormal(2.0))
    noise_std = pyro.sample("noise_std", dist.HalfNormal(2.0))
    with pyro.plate("groups", int(group.max()) + 1):
        # Standard offsets avoid the funnel that Normal(mean, group_std) has at a small group_std.
        offset = pyro.sample("offset", dist.Normal(0.0, 1.0))
    intercept = pyro.deterministic("intercept", mean + group_std * offset)
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(intercept[group] + slope * x, noise_std), obs=y)
