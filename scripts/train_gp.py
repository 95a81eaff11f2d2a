#!/usr/bin/env python3
"""The same as `pai-torch fit --model-type gp`."""

from pai_torch.cli.fit import fit_model
from pai_torch.cli.main import main

if __name__ == "__main__":
    main(fit_model, model_type="gp")
