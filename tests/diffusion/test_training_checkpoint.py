"""The format of an unfinished run. Users keep these files, so a new format needs a new fixture beside this one."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from pai_torch.core.distributed import ProcessGroup
from pai_torch.core.errors import InputError
from pai_torch.diffusion.training import TrainingSettings, train_prior
from pai_torch.diffusion.training import trainer as trainer_module
from pai_torch.diffusion.training.network import build_unet

# The settings.json of a run with SETTINGS on cat_32.png, and the shape of each parameter of its network.
LAYOUT = json.loads((Path(__file__).parents[1] / "data" / "training_run_v1.json").read_bytes())
SETTINGS = TrainingSettings(
    size=8, num_base_channels=8, num_residual_blocks=1, num_steps=2, batch_size=2, mixed_precision=False
)
SCALER_TENSORS = {"scaler/scale": torch.tensor(128.0), "scaler/growth_tracker": torch.tensor(7)}


def build_version_1_tensors():
    tensors = {"losses": torch.tensor([0.75], dtype=torch.float64)}
    for name, shape in LAYOUT["parameter_shapes"].items():
        values = {f"unet/{name}": 0.01, f"ema/{name}": 0.5}
        values |= {f"optimizer/{name}/exp_avg": 0.001, f"optimizer/{name}/exp_avg_sq": 0.25}
        tensors |= {key: torch.full(shape, value) for key, value in values.items()}
        tensors[f"optimizer/{name}/step"] = torch.tensor(1.0)
    return tensors


@pytest.fixture
def resume_run(tmp_path, photograph_path):
    """Return a function that writes an unfinished run in `tmp_path / "out"`, and resumes it."""

    def resume(tensors, version="1"):
        for name in ("images", "out"):
            (tmp_path / name).mkdir()
        shutil.copy(photograph_path, tmp_path / "images")
        (tmp_path / "out/settings.json").write_text(json.dumps(LAYOUT["settings"]))
        save_file(tensors, tmp_path / "out/checkpoint.safetensors", {"format_version": version})
        return train_prior(tmp_path / "images", tmp_path / "out", SETTINGS, device="cpu")

    return resume


@pytest.mark.parametrize("scaler_tensors", [{}, SCALER_TENSORS], ids=["float32", "float16"])
def test_run_of_format_version_1_resumes(resume_run, tmp_path, scaler_tensors):
    summary = resume_run(build_version_1_tensors() | scaler_tensors)
    assert (summary["num_resumed_steps"], summary["initial_loss"]) == (1, 0.75)
    # The second step has the decay 2/11, and Adam's second moment keeps its update below the tolerance.
    for weight in load_file(tmp_path / "out/unet/diffusion_pytorch_model.safetensors").values():
        torch.testing.assert_close(weight, torch.full_like(weight, (2 * 0.5 + 9 * 0.01) / 11), atol=1e-5, rtol=0)


@pytest.mark.parametrize(("dtype", "scaler_tensors"), [(torch.bfloat16, {}), (torch.float16, SCALER_TENSORS)])
def test_saved_checkpoint_has_the_layout_of_format_version_1(tmp_path, monkeypatch, dtype, scaler_tensors):
    monkeypatch.setattr(trainer_module, "select_dtype", lambda device: dtype)
    settings = TrainingSettings(size=8, num_base_channels=8, num_residual_blocks=1).fill_defaults()
    trainer = trainer_module.Trainer(*build_unet(settings, 3), settings, ProcessGroup(torch.device("cpu")))
    expected = build_version_1_tensors() | scaler_tensors
    save_file(expected, tmp_path / "loaded", {"format_version": "1"})
    trainer.load_checkpoint(tmp_path / "loaded")
    trainer.save_checkpoint(tmp_path / "saved")
    torch.testing.assert_close(load_file(tmp_path / "saved"), expected, atol=0, rtol=0)
    with safe_open(tmp_path / "saved", "pt") as file:
        assert file.metadata() == {"format_version": "1"}


def test_checkpoint_with_no_version_is_migrated(tmp_path, monkeypatch):
    monkeypatch.setattr(trainer_module, "select_dtype", lambda device: torch.float16)
    settings = TrainingSettings(size=8, num_base_channels=8, num_residual_blocks=1).fill_defaults()
    unet, scheduler = build_unet(settings, 3)
    expected = build_version_1_tensors()
    unversioned = {key: value for key, value in expected.items() if not key.startswith("optimizer/")}
    for index, (name, _) in enumerate(unet.named_parameters()):
        for key in ("step", "exp_avg", "exp_avg_sq"):
            unversioned[f"optimizer/{index}/{key}"] = expected[f"optimizer/{name}/{key}"].add_(index)
    save_file(unversioned, tmp_path / "loaded", {"scaler": json.dumps({"scale": 128.0, "_growth_tracker": 7})})
    trainer = trainer_module.Trainer(unet, scheduler, settings, ProcessGroup(torch.device("cpu")))
    trainer.load_checkpoint(tmp_path / "loaded")
    trainer.save_checkpoint(tmp_path / "saved")
    torch.testing.assert_close(load_file(tmp_path / "saved"), expected | SCALER_TENSORS, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("changes", "version", "message"),
    [
        ({}, "2", "format_version 2, but this release supports only 1"),
        ({"ema/conv_in.bias": torch.zeros(1)}, "1", r"ema/conv_in.bias has shape \(1,\), expected \(8,\)"),
        ({"optimizer/conv_in.bias/exp_avg": None}, "1", "optimizer/conv_in.bias/exp_avg"),
        ({"unet/extra.weight": torch.zeros(1)}, "1", "unet/extra.weight is an unexpected key"),
    ],
)
def test_incompatible_checkpoint_is_refused_and_kept(resume_run, tmp_path, changes, version, message):
    tensors = {key: value for key, value in (build_version_1_tensors() | changes).items() if value is not None}
    with pytest.raises(InputError, match=message):
        resume_run(tensors, version)
    assert load_file(tmp_path / "out/checkpoint.safetensors").keys() == tensors.keys()
