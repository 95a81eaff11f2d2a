from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_equal

import pai_torch
from pai_torch.filtering import (
    LinearGaussianStateSpaceModel,
    build_autoregressive,
    build_constant_velocity,
    build_local_level,
    build_local_linear_trend,
    build_seasonal,
    compute_log_likelihood,
)

DATA_DIRECTORY = Path(__file__).parents[1] / "data" / "filtering"


def test_saved_models_keep_their_values(tmp_path, sample_problem):
    arguments, y, controls = sample_problem(0, 5, 2, 2, is_varying=True, has_controls=True)
    model, structure = LinearGaussianStateSpaceModel(**arguments), build_seasonal(4) + build_local_level(2.0)
    pai_torch.save_model(model, tmp_path / "model")
    pai_torch.save_model(structure, tmp_path / "structure")
    loaded = pai_torch.load_model(tmp_path / "model")
    assert torch.equal(compute_log_likelihood(loaded, y, controls), compute_log_likelihood(model, y, controls))
    assert pai_torch.load_model(tmp_path / "structure") == structure


def test_state_space_model_of_version_1_opens():
    model = pai_torch.load_model(DATA_DIRECTORY / "state_space_model_v1.safetensors")
    expected = {
        "transition_matrix": [[1, 1], [0, 0.5]],
        "transition_covariance": [[2, 1], [1, 3]],
        "observation_matrix": [[1, 0]],
        "observation_covariance": [[[4]], [[5]]],
        "initial_mean": [6, 7],
        "initial_covariance": [[np.inf, 0], [0, 8]],
        "control_matrix": [[9], [10]],
    }
    assert_equal({name: getattr(model, name).tolist() for name in expected}, expected)


def test_structural_model_of_version_1_opens():
    structure = pai_torch.load_model(DATA_DIRECTORY / "structural_model_v1.safetensors")
    expected = build_local_level(1) + build_local_linear_trend(2, 3) + build_constant_velocity(1, 4)
    expected += build_seasonal(3, 5) + build_seasonal(7.5, 6, num_harmonics=1) + build_autoregressive(2, [0.5, 0.25], 7)
    assert structure == expected.replace_parameters(observation_std=8)
    model = structure.build_state_space_model()
    assert model.transition_covariance[0].diagonal().tolist() == pytest.approx(
        [1, 4, 9, 16 / 3, 16, 25, 0, 36, 36, 49, 0]
    )
