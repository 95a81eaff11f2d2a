"""Bayesian logistic regression: its uncertainty away from the data, and its calibration."""

from matplotlib.figure import Figure
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split

from pai_torch.core.scores import compute_accuracy
from pai_torch.models import BayesianLogisticRegression
from pai_torch.plotting.classification import plot_decision_boundary, plot_uncertainties
from pai_torch.plotting.regression import plot_calibration


def run_demo(seed: int = 0, device: str = "auto") -> tuple[Figure, dict[str, float]]:
    figure = Figure(figsize=(14, 4.5), layout="constrained")
    panels = figure.subplots(1, 3, width_ratios=(1.3, 1, 1))
    cancer = load_breast_cancer()
    labels = cancer.target_names[cancer.target]
    X, X_test, y, y_test = train_test_split(cancer.data, labels, test_size=0.5, random_state=seed)

    small = BayesianLogisticRegression(random_state=seed, device=device).fit(X[:60, :2], y[:60])
    plot_decision_boundary(panels[0], small.predict_distribution, X[:60, :2], y[:60])
    panels[0].set(title="60 tumors and two features", xlabel=cancer.feature_names[0], ylabel=cancer.feature_names[1])

    model = BayesianLogisticRegression(random_state=seed, device=device).fit(X, y)
    distribution = model.predict_distribution(X_test)
    plot_uncertainties(panels[1], distribution)
    panels[1].set_title("Held-out tumors, from all 30 features")
    plot_calibration(panels[2], distribution, y_test)
    return figure, {
        "Breast cancer: accuracy": compute_accuracy(distribution, y_test),
        "Breast cancer: mean stated probability": float(distribution.mean.amax(1).mean()),
    }
