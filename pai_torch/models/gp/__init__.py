"""Gaussian processes: GPyTorch kernels and means, with dense float64 algebra."""
