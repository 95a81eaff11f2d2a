#!/usr/bin/env python3
"""The same as `pai-torch fit --model-type logistic --task classification`."""

from pai_torch.cli.fit import fit_table
from pai_torch.cli.main import main

if __name__ == "__main__":
    main(fit_table, model_type="logistic", task="classification")
