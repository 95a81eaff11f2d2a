"""Bandits, and agents on Gymnasium's interface, that explore where their posterior is uncertain."""

__lazy_modules__ = ["pai_torch.rl.contextual_bandit", "pai_torch.rl.dqn", "pai_torch.rl.pets"]

from pai_torch.rl.agent import Agent
from pai_torch.rl.bandits import BernoulliBandit, GaussianBandit
from pai_torch.rl.contextual_bandit import ContextualBandit
from pai_torch.rl.dqn import BootstrappedDQNAgent
from pai_torch.rl.environments import DeepSea, RiverSwim, make_environment
from pai_torch.rl.mdp import run_policy_iteration, run_value_iteration
from pai_torch.rl.pets import PETSAgent
from pai_torch.rl.runs import Episodes, evaluate_agent, train_agent
from pai_torch.rl.tabular import PSRLAgent, QLearningAgent

__all__ = [
    "Agent",
    "BernoulliBandit",
    "BootstrappedDQNAgent",
    "ContextualBandit",
    "DeepSea",
    "Episodes",
    "GaussianBandit",
    "PETSAgent",
    "PSRLAgent",
    "QLearningAgent",
    "RiverSwim",
    "evaluate_agent",
    "make_environment",
    "run_policy_iteration",
    "run_value_iteration",
    "train_agent",
]
