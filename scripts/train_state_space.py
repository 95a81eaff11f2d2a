#!/usr/bin/env python3
"""The same as `pai-torch smooth --model-directory models`."""

from pai_torch.cli.main import main
from pai_torch.cli.smooth import smooth_series

if __name__ == "__main__":
    main(smooth_series, model_directory="models")
