"""`pai-torch inpaint`."""

__lazy_modules__ = ["pai_torch.cli.restoration"]

from typing import Any

import click

from pai_torch.cli.options import PATH
from pai_torch.cli.restoration import run_restoration
from pai_torch.cli.restoration_options import add_restoration_options


@click.command("inpaint")
@click.option("--mask", type=PATH, help="White, or paint, where the image is to be filled.")
@click.option("--invert-mask", is_flag=True, help="Fill where the mask is black or unpainted.")
@click.option("--dilate-mask", type=click.IntRange(min=0), default=0, help="Grow the hole by this many pixels.")
@add_restoration_options
def inpaint_image(**options: Any) -> None:
    """Fill the masked pixels of an image.

    With no --mask, fill its transparent pixels. If it has none, hide a central box, restore it and report the PSNR.
    """
    run_restoration("inpaint", **options)
