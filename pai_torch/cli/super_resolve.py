"""`pai-torch super-resolve`."""

__lazy_modules__ = ["pai_torch.cli.restoration"]

from typing import Any

import click

from pai_torch.cli.options import COUNT
from pai_torch.cli.restoration import run_restoration
from pai_torch.cli.restoration_options import add_restoration_options


@click.command("super-resolve")
@click.option("--factor", type=COUNT, default=4, show_default=True, help="Enlargement of each side.")
@click.option(
    "--kernel",
    "downsampling_kernel",
    type=click.Choice(["box", "bicubic", "lanczos"], case_sensitive=False),
    default="bicubic",
    show_default=True,
    help="How the image is taken to have been shrunk.",
)
@add_restoration_options
def super_resolve_image(**options: Any) -> None:
    """Enlarge an image."""
    run_restoration("super-resolve", **options)
