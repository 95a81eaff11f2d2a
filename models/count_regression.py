"""Negative binomial regression, for counts that vary more than a Poisson's. It also suits `PyroRegressor`.

pai-torch infer models/count_regression.py:program models/example_data.json
"""

import pyro
import pyro.distributions as dist


def program(x, counts=None):
    features = x.reshape(len(x), -1)
    intercept = pyro.sample("intercept", dist.Normal(0.0, 5.0))
    weights = pyro.sample("weights", dist.Normal(0.0, 2.0).expand([features.shape[1]]).to_event(1))
    concentration = pyro.sample("concentration", dist.LogNormal(1.0, 1.5))
    logits = intercept + features @ weights - concentration.log()
    with pyro.plate("rows", len(x)):
        pyro.sample("counts", dist.NegativeBinomial(concentration, logits=logits), obs=counts)
