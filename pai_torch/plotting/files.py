"""Writing of figures."""

import warnings
from pathlib import Path

from matplotlib.figure import Figure

from pai_torch.io.atomic import write_atomically


def write_figure(figure: Figure, path: Path) -> None:
    """Write `figure` atomically at 100 dpi, in the format of the suffix of `path`. Missing directories are created."""
    with write_atomically(path) as temporary_path, warnings.catch_warnings():
        # A user's column name may be in a script that the default font lacks.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.savefig(temporary_path, dpi=100)
