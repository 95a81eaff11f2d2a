"""scikit-learn estimators whose predictions are distributions."""

__lazy_modules__ = [
    "pai_torch.core.class_predictive",
    "pai_torch.core.predictive",
    "pai_torch.models.gp.classifier",
    "pai_torch.models.gp.regressor",
    "pai_torch.models.linear_regression",
    "pai_torch.models.logistic_regression",
    "pai_torch.models.networks.bayesian",
    "pai_torch.models.networks.dropout",
    "pai_torch.models.networks.ensemble",
    "pai_torch.models.pyro_regressor",
    "pai_torch.models.tables.model",
]

from pai_torch.core.class_predictive import ClassPredictive
from pai_torch.core.predictive import PredictiveDistribution
from pai_torch.models.gp.classifier import GPClassifier
from pai_torch.models.gp.regressor import GPRegressor
from pai_torch.models.linear_regression import BayesianLinearRegression
from pai_torch.models.logistic_regression import BayesianLogisticRegression
from pai_torch.models.networks.bayesian import BayesianNeuralNetworkClassifier, BayesianNeuralNetworkRegressor
from pai_torch.models.networks.dropout import MCDropoutClassifier, MCDropoutRegressor
from pai_torch.models.networks.ensemble import DeepEnsembleClassifier, DeepEnsembleRegressor
from pai_torch.models.pyro_regressor import PyroRegressor
from pai_torch.models.tables.model import TableModel

__all__ = [
    "BayesianLinearRegression",
    "BayesianLogisticRegression",
    "BayesianNeuralNetworkClassifier",
    "BayesianNeuralNetworkRegressor",
    "ClassPredictive",
    "DeepEnsembleClassifier",
    "DeepEnsembleRegressor",
    "GPClassifier",
    "GPRegressor",
    "MCDropoutClassifier",
    "MCDropoutRegressor",
    "PredictiveDistribution",
    "PyroRegressor",
    "TableModel",
]
