"""The output directory of a resumable run: settings.json marks its start, and summary.json its end."""

import json
import os
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pai_torch.core.distributed import ProcessGroup
from pai_torch.core.errors import InputError
from pai_torch.io.atomic import check_writable_directory, write_atomically

_FORMAT_VERSION = 1
# Temporary files, such as those of `write_atomically`, remain if the process is killed.
_TEMPORARY_FILE_PATTERN = f".{'[0-9a-f]' * 32}.*"


def write_json(path: Path, value: object) -> None:
    """Write `value` atomically, as indented JSON."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


@dataclass(frozen=True)
class RunDirectory:
    """`output_names` are the files and subdirectories that the run writes, and that `force` deletes.

    Every process of `group` calls `prepare` and then `start`, and the main process calls `finish`.
    """

    path: Path
    output_names: tuple[str, ...]
    group: ProcessGroup
    force: bool

    def prepare(self, settings: Mapping[str, Any], input_paths: Iterable[Path]) -> None:
        """Raise InputError unless the run can start or resume with the `settings` that are known before the scan."""
        check_writable_directory(self.path)
        directory = self.path.resolve()
        for path in input_paths:
            resolved = path.resolve()
            if resolved == directory or any(resolved.is_relative_to(directory / name) for name in self.output_names):
                raise InputError(f"the output would replace the input {path}; choose another --output-directory")
        self._check_resumption(settings)
        if self.group.is_main:
            for prefix in ("", *(f"{name}/**/" for name in self.output_names)):
                for path in list(self.path.glob(prefix + _TEMPORARY_FILE_PATTERN)):
                    _delete_path(path)
        self.group.wait_for_all()

    def start(self, settings: Mapping[str, Any]) -> None:
        """Keep the outputs of an unfinished run with equal `settings`. Otherwise, start from no outputs."""
        is_resumed = self._check_resumption(settings)
        self.group.wait_for_all()
        if self.group.is_main and not is_resumed:
            # Without settings.json, the outputs that an interrupted deletion leaves are never resumed.
            for path in (self.path / "settings.json", *self._find_outputs()):
                _delete_path(path)
            write_json(self.path / "settings.json", {"format_version": _FORMAT_VERSION, **settings})
        self.group.wait_for_all()

    def finish(self, summary: Mapping[str, Any]) -> None:
        """Write summary.json, which marks the run as finished."""
        write_json(self.path / "summary.json", summary)

    def _find_outputs(self) -> list[Path]:
        return [self.path / name for name in ("summary.json", *self.output_names) if os.path.lexists(self.path / name)]

    def _check_resumption(self, settings: Mapping[str, Any]) -> bool:
        """Return whether there is a run to resume, or raise InputError if existing files are in conflict."""
        if self.force:
            return False
        hint = "pass --force to replace it, or another --output-directory"
        outputs, settings_path = self._find_outputs(), self.path / "settings.json"
        if outputs and (outputs[0].name == "summary.json" or not settings_path.exists()):
            raise InputError(f"{outputs[0]} exists; {hint}")
        if not settings_path.exists():
            return False
        try:
            saved = json.loads(settings_path.read_bytes())
        except ValueError:
            saved = None
        if not isinstance(saved, dict) or saved.get("format_version") != _FORMAT_VERSION:
            raise InputError(f"{settings_path} is not a settings file of format_version {_FORMAT_VERSION}; {hint}")
        # A run that failed before its first output has nothing to lose.
        if not outputs:
            return False
        for key, value in settings.items():
            if saved.get(key) != value:
                change = (
                    f"other {key.removesuffix('_digest')} files"
                    if key.endswith("_digest")
                    else f"{key}={saved.get(key)}, not {value}"
                )
                raise InputError(f"cannot resume the run in {self.path}: it started with {change}; {hint}")
        return True


def _delete_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
