"""The run of one trial as a subprocess."""

import json
import math
import os
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from pai_torch.bayesopt.outcomes import Outcomes
from pai_torch.bayesopt.trials import Params
from pai_torch.core.errors import InputError

_NUM_TAIL_BYTES = 2**16


class TrialFailedError(Exception):
    """The message is the cause."""


def parse_command(command: str) -> list[str]:
    try:
        words = shlex.split(command if os.name == "posix" else command.replace("\\", "\\\\"))
    except ValueError as error:
        raise InputError(f"--command cannot be split into arguments: {error}") from None
    if operators := {"|", "||", "&&", ";", ">", ">>", "<", "2>&1"}.intersection(words):
        raise InputError(f"--command runs without a shell, so {min(operators)!r} has no effect; put it in a script")
    if not (words and shutil.which(words[0])):
        raise InputError(f"--command must start with an executable program, got {command!r}")
    return words


def build_arguments(words: Sequence[str], params: Params) -> list[str]:
    """Replace each {name} in the arguments by its value, and append --name=value for the other parameters."""
    placeholder = re.compile("|".join(re.escape(f"{{{name}}}") for name in params))
    used_names = {match[1:-1] for word in words[1:] for match in placeholder.findall(word)}
    arguments = [placeholder.sub(lambda match: str(params[match[0][1:-1]]), word) for word in words[1:]]
    return [words[0], *arguments, *(f"--{name}={value}" for name, value in params.items() if name not in used_names)]


def run_trial(arguments: Sequence[str], outcomes: Outcomes, timeout: float | None) -> dict[str, float]:
    """Return the outcomes on the last line of the program's standard output: a number, or a JSON object."""
    with tempfile.TemporaryFile() as output, _interrupt_on_termination():
        process = subprocess.Popen(arguments, stdin=subprocess.DEVNULL, stdout=output, start_new_session=True)
        try:
            status = process.wait(timeout)
        except subprocess.TimeoutExpired:
            raise TrialFailedError(f"it exceeded the timeout of {timeout:g} s") from None
        finally:
            if process.poll() is None:
                # The group includes the processes that the program has started.
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL) if os.name == "posix" else process.kill()
                process.wait()
        output.seek(max(0, output.seek(0, os.SEEK_END) - _NUM_TAIL_BYTES))
        last_line = "".join(output.read().decode(errors="replace").strip().splitlines()[-1:])
    if status:
        raise TrialFailedError(f"its exit status is {status}")
    try:
        result: Any = json.loads(last_line) if last_line.lstrip().startswith("{") else float(last_line)
        values = outcomes.parse_result(result).tolist()
    except ValueError:
        expected = f"{'a number or ' * (len(outcomes.names) == 1)}a JSON object with the keys {outcomes.names}"
        raise TrialFailedError(f"its last line of output must be {expected}, got {last_line[:200]!r}") from None
    if math.isnan(values[0]):
        raise TrialFailedError(f"its result is not finite: {last_line[:200]}")
    return dict(zip(outcomes.names, values, strict=True))


@contextmanager
def _interrupt_on_termination() -> Iterator[None]:
    """Raise KeyboardInterrupt for SIGTERM and SIGHUP, which do not reach a program in its own session."""
    numbers = [x for x in signal.Signals if x.name in ("SIGTERM", "SIGHUP") and signal.getsignal(x) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
