"""`pai-torch deblur`."""

__lazy_modules__ = ["pai_torch.cli.restoration"]

from typing import Any

import click

from pai_torch.cli.restoration import run_restoration
from pai_torch.cli.restoration_options import add_restoration_options


@click.command("deblur")
@click.option(
    "--kernel",
    "blur_kernel",
    required=True,
    metavar="STD|FILE",
    help="The standard deviation of a Gaussian blur in pixels, or a kernel as an image, .npy or text file.",
)
@add_restoration_options
def deblur_image(**options: Any) -> None:
    """Remove a known blur from an image."""
    run_restoration("deblur", **options)
