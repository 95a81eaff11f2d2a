"""The table of features. The second size is about ten times a usual one, except for the agents."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from benchmarks.sweep import inputs, jobs, peers


class Feature(NamedTuple):
    """`command` has the arguments of `pai-torch`, and a `script` takes them without the first word."""

    sizes: tuple[int, int]
    unit: str
    write_inputs: Callable
    job: Callable | None
    command: str | None = None
    script: str | None = None
    peer_name: str | None = None
    peer: Callable | None = None


def _build_fit_feature(class_name, model_type, num_rows, script=None, *peer):
    is_classification = class_name.endswith(("LogisticRegression", "Classifier"))
    return Feature(
        (150, num_rows),
        "rows",
        partial(inputs.write_table, is_classification=is_classification),
        partial(jobs.prepare_fit, class_name=class_name),
        f"fit table.csv --target y --model-type {model_type}",
        script,
        *peer,
    )


def _build_agent_feature(algorithm, class_name, environment_name, sizes, *peer, **options):
    return Feature(
        sizes,
        "steps",
        inputs.write_nothing,
        partial(jobs.prepare_agent, class_name=class_name, environment_name=environment_name, **options),
        f"train-agent {algorithm} {environment_name} --num-steps {{size}} --num-evaluation-episodes 2",
        "train_agent" if algorithm == "psrl" else None,
        *peer,
    )


def _build_library_feature(sizes, write_inputs, job, peer_name=None, peer=None):
    return Feature(sizes, "steps", write_inputs, job, peer_name=peer_name, peer=peer)


FEATURES = {
    "inpaint": Feature(
        (64**2, 10**7),
        "pixels",
        inputs.write_photograph,
        partial(jobs.prepare_restoration, mask="mask.png"),
        "inpaint --image image.png --mask mask.png --num-samples 0",
        "fps_smc_inpaint",
    ),
    "super-resolve": Feature(
        (64**2, 800**2),
        "pixels",
        partial(inputs.write_photograph, factor=4),
        partial(jobs.prepare_restoration, factor=4, num_steps=1),
        "super-resolve --image image.png --factor 4 --num-steps 1 --num-samples 0",
        "fps_smc_super_resolve",
    ),
    "deblur": Feature(
        (64**2, 800**2),
        "pixels",
        partial(inputs.write_photograph, blur_std=1.5),
        partial(jobs.prepare_restoration, blur_kernel=1.5, num_steps=1),
        "deblur --image image.png --kernel 1.5 --num-steps 1 --num-samples 0",
    ),
    "train-prior": Feature(
        (50, 20_000),
        "images",
        inputs.write_image_directory,
        jobs.prepare_prior_training,
        "train-prior images --num-steps 10 --num-base-channels 16",
        "train_prior",
    ),
    "evaluate-restoration": Feature(
        (3, 60),
        "images",
        inputs.write_image_directory,
        jobs.prepare_evaluation,
        "evaluate-restoration images --num-steps 2 --num-samples 2",
    ),
    "linear": _build_fit_feature(
        "BayesianLinearRegression",
        "linear",
        200_000,
        "train_regression",
        "BayesianRidge",
        partial(peers.prepare_linear_fit, class_name="BayesianRidge"),
    ),
    "logistic": _build_fit_feature(
        "BayesianLogisticRegression",
        "logistic",
        200_000,
        "train_classifier",
        "LogisticRegression",
        partial(peers.prepare_linear_fit, class_name="LogisticRegression"),
    ),
    "gp": _build_fit_feature("GPRegressor", "gp", 5000, "train_gp", "scikit-learn", peers.prepare_gp_fit),
    "gp-classifier": _build_fit_feature(
        "GPClassifier", "gp", 5000, None, "scikit-learn", partial(peers.prepare_gp_fit, is_classification=True)
    ),
    "robust": _build_fit_feature("PyroRegressor", "pyro", 10_000),
    "ensemble": _build_fit_feature(
        "DeepEnsembleRegressor", "ensemble", 20_000, "train_network", "5 MLPRegressor", peers.prepare_ensemble_fit
    ),
    "dropout": _build_fit_feature("MCDropoutRegressor", "dropout", 20_000),
    "bnn": _build_fit_feature("BayesianNeuralNetworkRegressor", "bnn", 20_000),
    "image-classifier": Feature((60, 5000), "images", inputs.write_image_directory, None, "fit images --max-steps 100"),
    "predict": Feature(
        (100, 200_000),
        "rows",
        inputs.write_model_and_table,
        jobs.prepare_prediction,
        "predict model.safetensors table.csv",
        peer_name="scikit-learn",
        peer=peers.prepare_prediction,
    ),
    "compare": Feature((150, 5000), "rows", inputs.write_table, None, "compare table.csv --target y --num-folds 2"),
    "infer": Feature(
        (50, 10_000),
        "rows",
        inputs.write_program_data,
        jobs.prepare_inference,
        f"infer '{jobs.PROGRAM_PATH}:program' data.json",
        peer_name="NumPyro",
        peer=peers.prepare_inference,
    ),
    **{
        name: _build_library_feature(
            (120, 20_000),
            inputs.write_series,
            partial(jobs.prepare_series_fit, has_season=has_season),
            "statsmodels",
            partial(peers.prepare_series_fit, has_season=has_season),
        )
        for name, has_season in (("level-fit", False), ("seasonal-fit", True))
    },
    "smooth": Feature(
        (120, 20_000),
        "steps",
        inputs.write_series,
        jobs.prepare_series_analysis,
        "smooth series.csv --column y --period 7",
        "train_state_space",
    ),
    **{
        name: _build_library_feature(
            (100, 10_000),
            inputs.write_pendulum,
            partial(jobs.prepare_nonlinear_filter, function_name=f"run_{name}_filter"),
            "FilterPy",
            partial(peers.prepare_nonlinear_filter, is_unscented=name == "unscented"),
        )
        for name in ("unscented", "extended")
    },
    "particle": _build_library_feature(
        (100, 10_000),
        inputs.write_pendulum,
        partial(jobs.prepare_nonlinear_filter, function_name="run_particle_filter"),
    ),
    "optimize": Feature(
        (15, 500),
        "trials",
        inputs.write_trials,
        jobs.prepare_suggestion,
        "optimize space.toml trials.csv",
        peer_name="GPSampler",
        peer=peers.prepare_suggestion,
    ),
    "bandit": _build_library_feature((1000, 100_000), inputs.write_nothing, jobs.prepare_bandit),
    "psrl": _build_agent_feature("psrl", "PSRLAgent", "FrozenLake-v1", (2000, 100_000)),
    "dqn": _build_agent_feature(
        "dqn",
        "BootstrappedDQNAgent",
        "Acrobot-v1",
        (1000, 20_000),
        "Stable-Baselines3",
        peers.prepare_dqn,
        num_members=1,
        prior_scale=0.0,
        epsilon=0.1,
    ),
    "bootstrapped-dqn": _build_agent_feature("bootstrapped-dqn", "BootstrappedDQNAgent", "Acrobot-v1", (1000, 20_000)),
    "pets": _build_agent_feature("pets", "PETSAgent", "Acrobot-v1", (300, 1500)),
}
