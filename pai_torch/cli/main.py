"""The entry point, and the translation of errors into exit statuses."""

import gc
import sys
from typing import NoReturn

import click

from pai_torch.cli.compare import compare_models
from pai_torch.cli.deblur import deblur_image
from pai_torch.cli.demo import run_tour
from pai_torch.cli.evaluate_restoration import run_evaluation
from pai_torch.cli.fit import fit_model
from pai_torch.cli.infer import infer_program
from pai_torch.cli.inpaint import inpaint_image
from pai_torch.cli.optimize import optimize_trials
from pai_torch.cli.predict import predict_table
from pai_torch.cli.smooth import smooth_series
from pai_torch.cli.super_resolve import super_resolve_image
from pai_torch.cli.train_agent import run_agent_training
from pai_torch.cli.train_prior import run_prior_training
from pai_torch.core.errors import InputError, NumericalError

command_group = click.Group(
    "pai-torch",
    [
        run_tour,
        inpaint_image,
        super_resolve_image,
        deblur_image,
        run_prior_training,
        run_evaluation,
        fit_model,
        predict_table,
        compare_models,
        infer_program,
        smooth_series,
        optimize_trials,
        run_agent_training,
    ],
    help="Probabilistic AI on PyTorch: every answer comes with its uncertainty.",
)


def main(command: click.Command = command_group, **defaults: str) -> NoReturn:
    """Run `command`. A user's mistake prints one line and exits with status 2, and a numerical failure with 1."""
    # The imports create many permanent objects, which each full garbage collection would scan again.
    gc.set_threshold(*gc.get_threshold()[:2], 200)
    try:
        sys.exit(command.main(standalone_mode=False, default_map=defaults, help_option_names=["-h", "--help"]))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(2)
    except click.ClickException as error:
        message, status = error.format_message(), 2
    except (InputError, OSError) as error:
        message, status = str(error), 2
    except NumericalError as error:
        message, status = str(error), 1
    except click.Abort:
        message, status = "interrupted", 130
    click.echo(f"Error: {' '.join(map(str.strip, message.splitlines()))}", err=True)
    sys.exit(status)
