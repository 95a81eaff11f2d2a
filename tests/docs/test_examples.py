"""The examples in README.md and docs/*.md work.

Every `python` block runs, and every `pai-torch` command in an `sh` block is parsed. The commands of an `sh` block
that follows `RUN_MARKER` also run. The blocks of a page run in order, in one namespace and one temporary directory.
"""

import re
import shlex
import shutil
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise, takewhile
from pathlib import Path
from unittest.mock import patch

import click
import pytest
from markdown_it import MarkdownIt
from markdown_it.token import Token

from pai_torch.cli.main import command_group

REPOSITORY_DIRECTORY = Path(__file__).parents[2]
PAGE_PATHS = [REPOSITORY_DIRECTORY / "README.md", *sorted(REPOSITORY_DIRECTORY.glob("docs/*.md"))]
# The files of the repository that an example may read.
INPUT_PATTERNS = ("models/*.py", "models/example_*", "docs/images/*")
RUN_MARKER = "<!-- test: run -->"

for_pages = pytest.mark.parametrize("page_path", PAGE_PATHS, ids=lambda path: path.name)


def read_code_blocks(page_path: Path) -> Iterator[tuple[Token, bool]]:
    """Yield each fenced block, and whether it follows `RUN_MARKER`."""
    tokens = MarkdownIt().parse(page_path.read_text(encoding="utf-8"))
    for previous, token in pairwise([Token("text", "", 0), *tokens]):
        if token.type == "fence":
            yield token, previous.content.strip() == RUN_MARKER


def extract_command_arguments(script: str) -> Iterator[list[str]]:
    """Yield the arguments of each call of `pai-torch` or `-m pai_torch`, up to the first shell operator."""
    pattern = r"(?:^|&&|[;|])\s*(?:\w+=\S*\s+)*(?:\S*/bin/)?pai-torch\s|\s-m pai_torch\s"
    for line in script.replace("\\\n", " ").splitlines():
        for match in re.finditer(pattern, line):
            words = shlex.split(line[match.end() :], comments=True)
            yield list(takewhile(lambda word: word not in ("&&", ";", "|", ">"), words))


def parse_command(arguments: list[str]) -> None:
    """Raise `click.UsageError` for an unknown command or option, an invalid value or a missing parameter."""
    # An example may name a path that does not exist, and --help exits after it has been parsed.
    with patch.object(click.Path, "convert", lambda self, value, *_: Path(value)), suppress(click.exceptions.Exit):
        context = command_group.make_context("pai-torch", list(arguments))
        name, command, command_arguments = command_group.resolve_command(context, arguments)
        command.make_context(name, command_arguments, parent=context)


def run_page(page_path: Path) -> None:
    namespace = {"__name__": "__main__"}
    for block, has_run_marker in read_code_blocks(page_path):
        if block.info == "python":
            # The padding makes a traceback show the line of the page.
            exec(compile("\n" * (block.map[0] + 1) + block.content, page_path, "exec"), namespace)
        elif has_run_marker:
            commands = list(extract_command_arguments(block.content))
            assert commands, f"{page_path.name}:{block.map[0]} marks a block with no pai-torch command"
            for arguments in commands:
                exit_status = command_group.main(arguments, "pai-torch", standalone_mode=False)
                assert not exit_status, f"pai-torch {shlex.join(arguments)} exited with status {exit_status}"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    for pattern in INPUT_PATTERNS:
        for path in REPOSITORY_DIRECTORY.glob(pattern):
            destination = tmp_path / path.relative_to(REPOSITORY_DIRECTORY)
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, destination)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@for_pages
@pytest.mark.filterwarnings("error::pai_torch.core.errors.ConvergenceWarning")
def test_examples_run(page_path):
    run_page(page_path)


@for_pages
def test_shell_commands_parse(page_path):
    for block, _ in read_code_blocks(page_path):
        if block.info == "sh":
            for arguments in extract_command_arguments(block.content):
                parse_command(arguments)
            for script_path in re.findall(r"\bscripts/\w+\.py", block.content):
                assert (REPOSITORY_DIRECTORY / script_path).is_file()


@pytest.mark.parametrize(
    "script",
    [
        "pai-torch unknown-command",
        "OMP_NUM_THREADS=1 .venv/bin/pai-torch smooth series.csv \\\n  --unknown-option 1  # A comment",
        "cd data && pai-torch train-agent unknown-algorithm RiverSwim | cat",
        "torchrun --standalone -m pai_torch train-prior",
    ],
)
def test_invalid_command_is_detected(script):
    (arguments,) = extract_command_arguments(script)
    with pytest.raises(click.UsageError):
        parse_command(arguments)


def test_blocks_share_a_namespace_and_marked_commands_run(working_directory):
    page_path = working_directory / "page.md"
    command = "pai-torch train-agent q-learning RiverSwim --num-steps 10 --no-plot --output agent.safetensors"
    page_path.write_text(f"```python\nx = 0\n```\n\n{RUN_MARKER}\n```sh\n{command}\n```\n\n```python\n1 / x\n```\n")
    with pytest.raises(ZeroDivisionError):
        run_page(page_path)
    assert Path("agent.safetensors").is_file()
