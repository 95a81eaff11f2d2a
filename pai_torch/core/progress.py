"""A progress bar with the time remaining."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    SpinnerColumn,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)


@contextmanager
def track_progress(description: str, total: int, *, enabled: bool = True) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances a bar on standard error. The bar appears on a terminal or in a notebook only."""
    console = Console(stderr=True)
    columns = TextColumn(description), BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), TextColumn("remaining")
    is_visible = enabled and (console.is_terminal or console.is_jupyter)
    with Progress(
        *columns,
        console=console,
        transient=True,
        disable=not is_visible,
        redirect_stdout=False,
        speed_estimate_period=600,
    ) as progress:
        task = progress.add_task(description, total=total)
        yield lambda amount: progress.advance(task, amount)


@contextmanager
def show_activity(description: str, *, enabled: bool = True) -> Iterator[None]:
    """Show a spinner and the elapsed time on a terminal, for work of unknown length."""
    console = Console(stderr=True)
    columns = SpinnerColumn(), TextColumn(description), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, disable=not (enabled and console.is_terminal)) as progress:
        progress.add_task(description, total=None)
        yield
