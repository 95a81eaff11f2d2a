"""Figures. A `plot_` function draws on the given axes, and a `build_` function returns a figure, without pyplot."""
