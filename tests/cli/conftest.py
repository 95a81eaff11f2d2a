import sys

import pytest

from pai_torch.cli.main import main


@pytest.fixture
def run_main(monkeypatch, capsys, tmp_path):
    """Return a function that runs a command line in `tmp_path`, and returns its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(command_line):
        monkeypatch.setattr(sys, "argv", ["pai-torch", *command_line.split()])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code or 0, *capsys.readouterr()

    return run
