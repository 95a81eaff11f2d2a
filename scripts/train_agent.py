#!/usr/bin/env python3
"""The same as `pai-torch train-agent`."""

from pai_torch.cli.main import main
from pai_torch.cli.train_agent import run_agent_training

if __name__ == "__main__":
    main(run_agent_training)
