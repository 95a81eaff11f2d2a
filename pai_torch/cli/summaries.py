"""The summary that a command prints."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

NOT_CONVERGED_WARNING = "The fit did not converge, so its uncertainty may be wrong."


def convert_to_json_value(value: Any) -> Any:
    """Return `value` with strings for paths, and None for NaN and infinity, which JSON cannot represent."""
    return json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)


def print_summary(summary: dict[str, Any], format_text: Callable[[dict[str, Any]], str], *, as_json: bool) -> None:
    """Print `summary` on standard output, as one line of JSON or as `format_text(summary)`."""
    click.echo(json.dumps(convert_to_json_value(summary)) if as_json else format_text(summary))


def describe_written_files(*paths: Path | None) -> str:
    *names, last_name = (click.format_filename(path) for path in paths if path)
    return f"Wrote {', '.join(names)} and {last_name}." if names else f"Wrote {last_name}."


def describe_written_directory(summary: dict[str, Any], figure_name: str | None) -> str:
    """`summary` has "output_directory" and "seconds", and may have "device"."""
    device = f" on {summary['device']}" if "device" in summary else ""
    hint = f": open {figure_name}" if figure_name else ""
    return f"Wrote {click.format_filename(summary['output_directory'])} in {summary['seconds']:.1f} s{device}{hint}."
