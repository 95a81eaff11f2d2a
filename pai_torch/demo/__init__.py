"""The tour of `pai-torch demo`. Each module is an example to copy: `run_demo` returns a figure and a summary."""

TOPICS = ("restoration", "linear", "logistic", "kalman", "gp", "networks", "optimization", "agents")
