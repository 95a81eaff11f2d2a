"""`train-prior` and `evaluate-restoration`."""

import csv
import dataclasses
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from pai_torch.cli.evaluate_restoration import run_evaluation
from pai_torch.cli.train_prior import run_prior_training
from pai_torch.core.errors import NonFiniteError
from pai_torch.diffusion import load_prior, restoration
from pai_torch.diffusion.evaluation import EvaluationSettings, evaluate_restoration
from pai_torch.diffusion.evaluation import run as evaluation_run
from pai_torch.diffusion.evaluation.degradations import TASK_NAMES
from pai_torch.diffusion.training import TrainingSettings, train_prior
from pai_torch.diffusion.training.trainer import Trainer

SCRIPT_PATH = Path(__file__).parents[2] / "scripts" / "train_prior.py"
TRAIN = "train-prior images --device cpu --size 8 --num-base-channels 8 --num-residual-blocks 1 --num-steps 4"
TRAIN += " --batch-size 3 --checkpoint-seconds 0"
EVALUATE = "evaluate-restoration images --device cpu --prior prior --size 16 --num-steps 2 --num-samples 3"
WEIGHTS_NAME = "unet/diffusion_pytorch_model.safetensors"
# Runs the command, and sends SIGKILL to its own process just before the third rename to the file named by argv[1].
KILLED_PROGRAM = """
import os, pathlib, signal, sys
from pai_torch.cli.main import main
name, replace, targets = sys.argv.pop(1), pathlib.Path.replace, []
def replace_or_kill(path, target):
    targets.append(target.name)
    if targets.count(name) == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    return replace(path, target)
pathlib.Path.replace = replace_or_kill
main()
"""


@pytest.fixture
def run_command(monkeypatch, run_main, small_checkpoint):
    """Return a function that runs a command line on one thread, beside `prior` and `images`, which has 5 images."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    shutil.copytree(small_checkpoint, "prior")
    Path("images/nested").mkdir(parents=True)
    rng = np.random.default_rng(0)
    for name, mode, size in [
        ("a.jpg", "RGB", (40, 24)),
        ("b.png", "RGBA", (16, 16)),
        ("c.png", "P", (7, 5)),
        ("nested/d.tiff", "CMYK", (20, 33)),
    ]:
        Image.fromarray(rng.integers(0, 256, (4, 4, 4), dtype=np.uint8)).resize(size).convert(mode).save(
            f"images/{name}"
        )
    Image.fromarray(rng.integers(0, 2**16, (18, 18), dtype=np.uint16)).save("images/e.png")
    Path("images/.DS_Store").write_bytes(b"\0\0\0\1Bud1")
    Path("images/corrupt.png").write_bytes(Path("images/e.png").read_bytes()[:200])

    num_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield run_main
    torch.set_num_threads(num_threads)


def read_files(directory):
    """Return the content of each file except summary.json, which holds the elapsed time."""
    paths = [path for path in Path(directory).rglob("*") if path.is_file() and path.name != "summary.json"]
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def run_torchrun(*arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    process = subprocess.run(
        [*launcher, "--nproc-per-node=2", *arguments, "--json"],
        capture_output=True,
        text=True,
        timeout=300,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
    )
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def interrupt_second_call(patch, owner, name):
    function, calls = getattr(owner, name), []

    def call_or_interrupt(*arguments):
        calls.append(arguments)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return function(*arguments)

    patch.setattr(owner, name, call_or_interrupt)


def test_training_on_a_mixed_directory_reports_skipped_files_and_gives_a_prior(run_command):
    state = torch.get_rng_state()
    status, stdout, stderr = run_command(TRAIN)
    assert status == 0
    assert torch.equal(state, torch.get_rng_state())
    assert "Images: 5. Skipped files: 2." in stdout
    assert stderr.startswith("Skipped .DS_Store: it is hidden.\nSkipped corrupt.png: the data is truncated or corrupt")
    expected_names = {"loss.png", "settings.json", "model_index.json", "scheduler/scheduler_config.json"}
    expected_names |= {WEIGHTS_NAME, "unet/config.json", "unet/moments.safetensors"}
    assert set(read_files("models/images")) == expected_names
    assert len({Path("models/images", name).stat().st_mode for name in expected_names}) == 1
    prior = load_prior("models/images", device="cpu")
    assert (prior.shape, prior.fit_covariance_scale) == ((3, 8, 8), False)
    Image.new("RGB", (8, 8), "gray").save("image.png")
    assert run_command("inpaint --image image.png --prior models/images --num-steps 2 --num-samples 0")[0] == 0


def test_gray_images_give_a_gray_prior_with_their_mean_and_the_output_is_not_an_input(run_command):
    Path("gray").mkdir()
    for level in (51, 153):
        Image.new("L", (12, 12), level).save(f"gray/{level}.png")
    for _ in range(2):
        _, stdout, _ = run_command(TRAIN.replace("images", "gray") + " --output-directory gray/out --force --json")
        assert (json.loads(stdout)["num_images"], json.loads(stdout)["skipped_files"]) == (2, {})
    expected = torch.full((1, 8, 8), 0.4, dtype=torch.float64)
    torch.testing.assert_close(load_prior("gray/out").mean, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "options", [{"out_channels": 6}, {"in_channels": 1, "out_channels": 1, "sample_size": (8, 16)}]
)
def test_fine_tuning_starts_from_the_weights_of_the_prior(run_command, save_checkpoint, options):
    directory = save_checkpoint(**options)
    assert run_command(f"train-prior images --prior {directory} --num-steps 1 --batch-size 2")[0] == 0
    initial, final = load_file(directory / WEIGHTS_NAME), load_file(Path("models/images", WEIGHTS_NAME))
    # Adam's first step has the size of the learning rate, and the average moves by 0.9 of it.
    assert max(float((final[key] - initial[key]).abs().max()) for key in initial) == pytest.approx(1.8e-5, rel=0.02)
    assert load_prior("models/images").prediction_type == "epsilon"


def test_data_loading_workers_do_not_change_the_result(run_command):
    for num_workers in (0, 1):
        assert run_command(f"{TRAIN} --num-workers {num_workers} --output-directory {num_workers}")[0] == 0
    assert read_files("0") == read_files("1")


def test_divergence_writes_no_prior(run_command):
    status, _, stderr = run_command(f"{TRAIN} --learning-rate 1e30")
    assert status == 1
    assert "training diverged" in stderr
    assert not Path("models/images/unet").exists()


def test_evaluation_scores_match_the_written_images(run_command):
    status, stdout, _ = run_command(f"{EVALUATE} --task sr4")
    directory = Path("outputs/images-sr4")
    summary = json.loads((directory / "summary.json").read_text())
    rows = list(csv.DictReader((directory / "scores.csv").read_text().splitlines()))
    assert status == 0
    assert [row["image"] for row in rows] == ["a.jpg", "b.png", "c.png", "e.png", "nested/d.tiff"]
    assert list(summary["skipped_files"]) == [".DS_Store", "corrupt.png"]
    for row in rows:
        original, restored = (
            np.array(Image.open(directory / "per-image" / row["image"] / name)) / 255
            for name in ("original.png", "restored.png")
        )
        assert float(row["psnr"]) == pytest.approx(-10 * np.log10(np.mean((original - restored) ** 2)), abs=0.05)
    assert f"PSNR {np.mean([float(row['psnr']) for row in rows]):.2f} ±" in stdout
    assert "50.0% interval" in stdout
    Image.open(directory / "evaluation.png").verify()


def test_evaluation_at_the_own_size_skips_a_tiny_image_and_ignores_other_files(run_command):
    run_command(f"{EVALUATE} --output-directory all")
    for name in ("a.jpg", "e.png", "nested/d.tiff"):
        Path("images", name).unlink()
    status, stdout, stderr = run_command(EVALUATE.replace("--size 16", "--output-directory one --json"))
    assert (status, json.loads(stdout)["psnr_standard_error"]) == (0, None)
    assert "Skipped c.png: its size, 7x5, is below 8 pixels." in stderr
    assert read_files("one/per-image/b.png") == read_files("all/per-image/b.png")


@pytest.mark.parametrize(
    ("command_line", "file_name", "key"),
    [(TRAIN, "checkpoint.safetensors", "num_resumed_steps"), (EVALUATE, "scores.json", "num_resumed_images")],
    ids=["train", "evaluate"],
)
def test_killed_run_resumes_and_ends_with_the_same_files(run_command, command_line, file_name, key):
    arguments = [file_name, *command_line.split(), "--output-directory", "killed"]
    process = subprocess.run([sys.executable, "-c", KILLED_PROGRAM, *arguments], capture_output=True, timeout=300)
    assert process.returncode == -signal.SIGKILL, process.stderr
    _, stdout, _ = run_command(f"{command_line} --output-directory killed --json")
    assert json.loads(stdout)[key] == 2
    run_command(f"{command_line} --output-directory uninterrupted")
    assert read_files("killed") == read_files("uninterrupted")


@pytest.mark.parametrize(
    ("command_line", "owner", "name"),
    [
        ("train-prior images --prior prior --num-steps 2 --batch-size 1 --checkpoint-seconds 0", Trainer, "run_step"),
        (EVALUATE, evaluation_run, "evaluate_image"),
    ],
    ids=["train", "evaluate"],
)
def test_other_settings_or_inputs_need_force(run_command, monkeypatch, command_line, owner, name):
    command_line += " --output-directory out"
    with monkeypatch.context() as patch:
        interrupt_second_call(patch, owner, name)
        assert run_command(command_line)[0] == 130
    files = read_files("out")
    assert "it started with seed=0, not 1; pass --force" in run_command(f"{command_line} --seed 1")[2]
    Image.new("RGB", (16, 16)).save("images/b.png")
    assert "other image files" in run_command(command_line)[2]
    with Path("prior/unet/config.json").open("a") as file:
        file.write("\n")
    assert "other prior files" in run_command(command_line)[2]
    assert read_files("out") == files

    Path("out/notes.txt").touch()
    assert run_command(f"{command_line} --force")[0] == 0
    assert Path("out/notes.txt").exists()
    assert "summary.json exists; pass --force" in run_command(command_line)[2]


def test_corrupt_checkpoint_is_refused(run_command, monkeypatch):
    interrupt_second_call(monkeypatch, Trainer, "run_step")
    run_command(TRAIN)
    os.truncate("models/images/checkpoint.safetensors", 1000)
    status, _, stderr = run_command(TRAIN)
    assert status == 2
    assert "cannot resume from models/images/checkpoint.safetensors" in stderr


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        (f"{TRAIN} --size 12", "size must be a multiple of 8"),
        (f"{TRAIN} --prior prior", "size cannot be combined with prior"),
        (f"{TRAIN} --learning-rate nan", "learning_rate must be one positive number"),
        (f"{TRAIN} --output-directory prior", "exists; pass --force"),
        (f"{TRAIN} --output-directory images --force", "would replace the input"),
        (f"{TRAIN} --output-directory images/a.jpg", "not a writable directory"),
        (TRAIN.replace("images", "prior"), "prior has no usable image"),
        (TRAIN.replace("images", "missing"), "does not exist"),
        ("train-prior images --prior prior --output-directory prior --force", "would replace the input"),
        ("train-prior images --prior images/a.jpg", "is a file; fine-tuning needs"),
        (f"{TRAIN} --size 80000000", "120 megapixels"),
        (f"{EVALUATE} --size 80000000", "120 megapixels"),
        (f"{EVALUATE} --num-samples 1", "'--num-samples': 1 is not in the range x>=2"),
        (f"{EVALUATE} --noise-std 25", "0-1 scale"),
    ],
)
def test_mistake_exits_with_one_line_and_writes_nothing(run_command, command_line, message):
    paths = set(Path().rglob("*"))
    status, _, stderr = run_command(command_line)
    assert (status, stderr.count("\n")) == (2, 1)
    assert message in stderr
    assert set(Path().rglob("*")) == paths


def test_two_training_processes_resume_the_run_of_one(run_command, monkeypatch):
    # Each process draws its own dropout mask, and the batch of 3 is divided unevenly.
    command_line = f"{TRAIN} --dropout 0 --no-mixed-precision --learning-rate 0.01"
    expected = json.loads(run_command(f"{command_line} --output-directory one --json")[1])
    interrupt_second_call(monkeypatch, Trainer, "run_step")
    run_command(f"{command_line} --output-directory two")
    summary = run_torchrun(SCRIPT_PATH, *command_line.split()[1:], "--output-directory", "two")
    assert (summary["num_processes"], summary["num_resumed_steps"]) == (2, 1)
    assert summary["skipped_files"] == expected["skipped_files"]
    assert summary["final_loss"] == pytest.approx(expected["final_loss"], rel=1e-4)
    one, two = (load_prior(name, device="cpu") for name in ("one", "two"))
    assert torch.equal(one.covariance.variances, two.covariance.variances)
    weights = [load_file(Path(name, WEIGHTS_NAME))["conv_in.weight"] for name in ("one", "two")]
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)
    assert read_files("one").keys() == read_files("two").keys()


def test_two_evaluation_processes_write_the_files_of_one(run_command):
    command_line = f"{EVALUATE} --task motion-blur"
    run_command(f"{command_line} --output-directory one")
    assert run_torchrun("-m", "pai_torch", *command_line.split(), "--output-directory", "two")["num_processes"] == 2
    assert read_files("one") == read_files("two")


@pytest.mark.parametrize(
    ("command", "settings"), [(run_prior_training, TrainingSettings()), (run_evaluation, EvaluationSettings())]
)
def test_command_has_the_defaults_of_the_library(command, settings):
    assert dataclasses.asdict(settings).items() <= command.make_context(command.name, ["."]).params.items()


def test_command_offers_every_task():
    assert next(option for option in run_evaluation.params if option.name == "task").type.choices == TASK_NAMES


def test_outputs_of_other_runs_are_not_inputs(run_command):
    Path("images/nested/settings.json").write_text('{"format_version": 1}')
    run_command(f"{TRAIN} --output-directory images/model")
    run_command(f"{EVALUATE} --output-directory images/scores")
    options = "--prior prior --num-steps 2 --num-samples 0 --no-plot"
    run_command(f"inpaint --image images/b.png {options} --output-directory images/b")
    summary = json.loads(run_command(f"{TRAIN} --json")[1])
    assert summary["num_images"] == 5
    assert [name for name, cause in summary["skipped_files"].items() if "output" in cause] == ["b", "model", "scores"]


@pytest.mark.parametrize("options", ["--variant dou_song --num-steps 5000", "--num-samples 999999999"])
def test_invalid_sampler_setting_keeps_the_earlier_evaluation(run_command, options):
    run_command(EVALUATE)
    files = read_files("outputs")
    status, _, stderr = run_command(f"{EVALUATE} --force {options}")
    assert (status, options.split()[-1] in stderr) == (2, True)
    assert read_files("outputs") == files


def test_evaluation_skips_an_image_above_the_sample_limit(run_command, monkeypatch):
    monkeypatch.setattr(restoration, "MAX_NUM_SAMPLE_VALUES", 3 * 3 * 20 * 33)
    status, stdout, stderr = run_command(EVALUATE.replace("--size 16", "--json"))
    assert (status, json.loads(stdout)["num_images"]) == (0, 3)
    assert "Skipped a.jpg: num_samples must be at most 2" in stderr


def test_numerical_failure_names_the_image(run_command, monkeypatch):
    def raise_error(*arguments):
        raise NonFiniteError("the denoiser returned NaN")

    monkeypatch.setattr(evaluation_run, "evaluate_image", raise_error)
    status, _, stderr = run_command(EVALUATE)
    assert (status, "images/a.jpg: the denoiser returned NaN" in stderr) == (1, True)


@pytest.mark.usefixtures("run_command")
def test_settings_accept_a_path_as_the_prior():
    training = TrainingSettings(prior=Path("prior"), num_steps=1, batch_size=1)
    evaluation = EvaluationSettings(prior=Path("prior"), size=16, num_steps=2, num_samples=2)
    assert train_prior("images", "model", training, device="cpu")["prior"] == "prior"
    assert evaluate_restoration("images", "scores", evaluation, device="cpu")["prior"] == "prior"
