"""Reinforcement learning that explores where it is uncertain: posterior sampling, bootstrapped DQN and PETS."""

from matplotlib.figure import Figure

from pai_torch.plotting.agents import plot_learning_curve
from pai_torch.rl import BootstrappedDQNAgent, PETSAgent, PSRLAgent, evaluate_agent, make_environment, train_agent


def run_demo(seed: int = 0, device: str = "auto", num_pets_steps: int = 1200) -> tuple[Figure, dict[str, float]]:
    river, sea = make_environment("RiverSwim"), make_environment("DeepSea", size=10)
    pendulum = make_environment("Pendulum-v1")
    psrl = PSRLAgent(river.observation_space, river.action_space, seed=seed)
    dqn = BootstrappedDQNAgent(sea.observation_space, sea.action_space, seed=seed, device=device)
    pets = PETSAgent(pendulum.observation_space, pendulum.action_space, seed=seed, device=device)
    runs = {
        "PSRL on RiverSwim": (psrl, river, 3000, 100),
        "Bootstrapped DQN on Deep Sea": (dqn, sea, 4000, 4),
        "PETS on Pendulum": (pets, pendulum, num_pets_steps, 4),
    }

    figure, scores = Figure(figsize=(14, 4.5), layout="constrained"), {}
    for axes, (name, run) in zip(figure.subplots(1, 3), runs.items(), strict=True):
        agent, environment, num_steps, num_episodes = run
        training = train_agent(agent, environment, num_steps, seed=seed)
        evaluation = evaluate_agent(agent, environment, num_episodes, seed=seed)
        scores[f"{name}: mean evaluation return"] = evaluation.mean_return
        plot_learning_curve(axes, training, evaluation)
        axes.set_title(name)
    return figure, scores
