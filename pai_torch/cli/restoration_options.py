"""The options that the restoration commands share."""

import click

from pai_torch.cli.options import COUNT, PATH, add_common_options, add_seed_option, combine_options

# `evaluate-restoration` has these too.
add_sampler_options = combine_options(
    click.option(
        "--prior",
        default="google/ddpm-cifar10-32",
        show_default=True,
        help="A Hub name, a diffusers directory or an ADM .pt file.",
    ),
    click.option(
        "--variant",
        type=click.Choice(["twisted", "dou_song"], case_sensitive=False),
        default="twisted",
        show_default=True,
        help="dou_song is the published filter.",
    ),
    click.option("--num-particles", type=COUNT, help="Particles for each sample.  [default: 1]"),
    click.option(
        "--num-steps",
        type=COUNT,
        help="Denoising steps.  [default: 20 at the prior's size and 12 or 6 at others; 1000 for dou_song]",
    ),
)
add_restoration_options = combine_options(
    click.option("--image", "images", required=True, multiple=True, type=PATH, help="One or more images to restore."),
    # A shell expands `--image *.jpg` to one option value and further arguments.
    click.argument("more_images", nargs=-1, type=PATH, metavar=""),
    click.option(
        "--output-directory",
        type=PATH,
        help="Several images get one subdirectory each.  [default: outputs/<image name>-<command>]",
    ),
    add_sampler_options,
    click.option(
        "--num-samples",
        type=click.IntRange(min=0),
        help="Posterior samples of each image.  [default: 8, or fewer where that takes over five minutes]",
    ),
    click.option(
        "--noise-std",
        type=float,
        help="The image's noise on the 0-1 scale.  [default: 0 to inpaint, 0.005 to super-resolve, 0.01 to deblur]",
    ),
    add_seed_option,
    add_common_options,
)
