#!/usr/bin/env python3
"""Tune a scikit-learn support vector classifier on the digits data, and compare it with the default one."""

from pathlib import Path

import click

from pai_torch.cli.main import main
from pai_torch.cli.options import PATH, add_force_option, add_seed_option
from pai_torch.cli.outputs import check_output_files


@click.command(help=__doc__)
@click.option("--num-trials", type=click.IntRange(1, 3000), default=25, show_default=True, help="Settings to try.")
@click.option(
    "--output-directory",
    type=PATH,
    default="outputs/hyperparameters",
    show_default=True,
    help="For the table of trials and the figure.",
)
@add_seed_option
@add_force_option
def tune_classifier(num_trials: int, seed: int, output_directory: Path, force: bool) -> None:
    table_path, figure_path = output_directory / "trials.csv", output_directory / "optimization.png"
    check_output_files([table_path, figure_path], [], force=force)

    # These imports take seconds, which --help and a wrong option should not.
    from sklearn.datasets import load_digits
    from sklearn.model_selection import cross_val_score, train_test_split
    from sklearn.svm import SVC

    from pai_torch.bayesopt import CategoricalParameter, FloatParameter, minimize
    from pai_torch.io.tables import write_table
    from pai_torch.plotting.files import write_figure
    from pai_torch.plotting.optimization import build_optimization_figure

    X, y = load_digits(return_X_y=True)
    X_train, X_test, y_train, y_test = train_test_split(X / 16, y, test_size=0.5, stratify=y, random_state=seed % 2**32)

    def compute_error_rate(**params: float | str) -> float:
        return 1 - cross_val_score(SVC(**params), X_train, y_train, cv=3).mean()

    space = {
        "C": FloatParameter(1e-2, 1e3, log=True),
        "gamma": FloatParameter(1e-4, 10, log=True),
        "kernel": CategoricalParameter(["rbf", "poly"]),
    }
    # The folds are fixed, so a repeated trial gives the same error rate.
    optimizer = minimize(compute_error_rate, space, num_trials, noisy=False, seed=seed)
    for label, params in (("Defaults", {}), (f"Tuned {optimizer.best_params}", optimizer.best_params)):
        test_error_rate = 1 - SVC(**params).fit(X_train, y_train).score(X_test, y_test)
        click.echo(
            f"{label}: {compute_error_rate(**params):.2%} cross-validated errors, {test_error_rate:.2%} held out"
        )
    write_table(table_path, [optimizer.to_frame()])
    write_figure(build_optimization_figure(optimizer), figure_path)
    click.echo(f"Wrote {table_path} and {figure_path}.")


if __name__ == "__main__":
    main(tune_classifier)
