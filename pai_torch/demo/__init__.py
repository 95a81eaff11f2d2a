"""The tour of `pai-torch demo`. Each module is an example to copy: its `run_demo` returns a figure and its scores."""

TOPICS = ("restoration", "linear", "logistic", "kalman", "gp", "networks", "optimization", "agents")
