"""The file from which an interrupted run resumes."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pai_torch.core.errors import InputError
from pai_torch.io.model_files import read_model_file, write_model_file

_MIN_SECONDS_BETWEEN_WRITES = 10.0


class Checkpoint:
    """Holds the latest state of each stage of a run, in the saved-model format. With no `path`, it writes nothing.

    `settings` identify the run: a file of a run with other settings is refused, and kept.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None, settings: dict[str, Any] | None = None) -> None:
        self._path, self._write_time = None if path is None else Path(path), time.monotonic()
        self._document: dict[str, Any] = {"type": "checkpoint", "settings": settings or {}, "stages": {}}
        if self._path is None or not self._path.exists():
            return
        saved = read_model_file(self._path)
        if saved.get("type") != "checkpoint":
            raise InputError(f"{path} is not a checkpoint; choose another checkpoint path")
        for name, value in saved["settings"].items():
            if (current := self._document["settings"].get(name)) != value:
                change = "other data" if name == "data_digest" else f"{name}={value!r}, not {current!r}"
                raise InputError(f"cannot resume from {path}: it started with {change}; delete it to start again")
        self._document = saved

    @property
    def is_due(self) -> bool:
        return self._path is not None and time.monotonic() - self._write_time > _MIN_SECONDS_BETWEEN_WRITES

    def load_stage(self, name: str, create_state: Callable[[], Any]) -> Any:
        if name not in self._document["stages"]:
            self._document["stages"][name] = create_state()
        return self._document["stages"][name]

    def store_stage(self, name: str, state: Any) -> None:
        """`state` must not be modified afterwards."""
        self._document["stages"][name] = state
        if self.is_due:
            self._write()

    @contextmanager
    def guard_run(self) -> Iterator[None]:
        """Write the file if the block is interrupted, and delete it if the block succeeds."""
        try:
            yield
        except KeyboardInterrupt:
            self._write()
            raise
        if self._path:
            self._path.unlink(missing_ok=True)

    def _write(self) -> None:
        if self._path:
            write_model_file(self._document, self._path)
        self._write_time = time.monotonic()
