"""The samples that bandits and agents need, beside their peers, over five seeds or more.

Targets:
- pendulum: PETS reaches a mean return of −200 within 2,000 steps, and in half of the steps of SAC.
- cartpole: bootstrapped DQN reaches 475 in half of the steps of Stable-Baselines3's DQN.
- deep_sea: bootstrapped DQN solves size 20 within 2,000 episodes, and ε-greedy DQN does not.
- river_swim: PSRL has a quarter of the regret of ε-greedy Q-learning, at the best of three values of ε.
- bandit: Thompson sampling has half of the regret of UCB1 on ten Bernoulli arms.

Stable-Baselines3 has the tuned settings of RL Baselines3 Zoo. Its step counts are cached in results/agents.json.
"""

import argparse
import json
import math
import statistics
import time
from functools import partial
from pathlib import Path

import numpy as np

from pai_torch import rl

_CACHE_PATH = Path(__file__).parent / "results" / "agents.json"
_DQN_SETTINGS = {
    "learning_rate": 2.3e-3,
    "batch_size": 64,
    "buffer_size": 100_000,
    "learning_starts": 1000,
    "gamma": 0.99,
    "target_update_interval": 10,
    "train_freq": 256,
    "gradient_steps": 128,
    "exploration_fraction": 0.16,
    "exploration_final_eps": 0.04,
    "policy_kwargs": {"net_arch": [256, 256]},
}
# The environment, the return to reach, the steps between evaluations, our class and step limit, and the peer's.
_RACES = {
    "pendulum": ("Pendulum-v1", -200, 400, ("PETSAgent", 2000), ("SAC", {"learning_rate": 1e-3}, 20_000)),
    "cartpole": ("CartPole-v1", 475, 1000, ("BootstrappedDQNAgent", 50_000), ("DQN", _DQN_SETTINGS, 50_000)),
}
_NUM_EVALUATION_EPISODES = 10


class PeerPolicy:
    """Lets `evaluate_agent` run a Stable-Baselines3 model, from the same resets as our agents."""

    def __init__(self, model):
        self.observation_space, self.action_space = model.observation_space, model.action_space
        self.select_action = lambda observation, explore: model.predict(observation, deterministic=True)[0]
        self.start_episode = lambda: None


def count_our_steps(task, seed):
    name, goal, interval, (class_name, limit), _ = _RACES[task]
    environment = rl.make_environment(name)
    agent = getattr(rl, class_name)(environment.observation_space, environment.action_space, seed=seed)
    for num_steps in range(interval, limit + 1, interval):
        start_time = time.process_time()
        rl.train_agent(agent, environment, interval)
        seconds = time.process_time() - start_time
        mean = rl.evaluate_agent(agent, environment, _NUM_EVALUATION_EPISODES, seed=seed).mean_return
        if mean >= goal:
            print(
                f"  seed {seed}: {mean:.0f} after {num_steps:,} steps; {seconds / interval:.3f} CPU s a step",
                flush=True,
            )
            return num_steps
    return math.inf


def count_peer_steps(task, seed):
    import stable_baselines3

    name, goal, interval, _, (class_name, settings, limit) = _RACES[task]
    model = getattr(stable_baselines3, class_name)("MlpPolicy", rl.make_environment(name), seed=seed, **settings)
    evaluate = partial(
        rl.evaluate_agent, PeerPolicy(model), rl.make_environment(name), _NUM_EVALUATION_EPISODES, seed=seed
    )
    is_solved = False

    def should_continue(*_):
        nonlocal is_solved
        is_solved = not model.num_timesteps % interval and evaluate().mean_return >= goal
        return not is_solved

    model.learn(limit, should_continue)
    return model.num_timesteps if is_solved else math.inf


def run_race(task, seeds, peers_only):
    for seed in seeds:
        if f"{task}/{seed}" not in (cache := json.loads(_CACHE_PATH.read_text()) if _CACHE_PATH.exists() else {}):
            cache[f"{task}/{seed}"] = str(count_peer_steps(task, seed))
            _CACHE_PATH.write_text(json.dumps(cache, indent=1, sort_keys=True) + "\n")
    peers = [float(cache[f"{task}/{seed}"]) for seed in seeds]
    ours = [math.nan] if peers_only else [count_our_steps(task, seed) for seed in seeds]
    ratio = statistics.median(ours) / statistics.median(peers)
    print(f"{task}: steps {ours}, peer {peers}; ratio of the medians {ratio:.2f}")


def count_deep_sea_episodes(seed, **options):
    """Solved means that 25 of 50 consecutive training episodes find the reward."""
    environment = rl.DeepSea(20, mapping_seed=seed)
    agent = rl.BootstrappedDQNAgent(environment.observation_space, environment.action_space, seed=seed, **options)
    for num_episodes in range(50, 2001, 50):
        if sum(value > 0.5 for value in rl.train_agent(agent, environment, 50 * 20).returns) >= 25:
            return num_episodes
    return math.inf


def measure_river_swim_regret(cls, **options):
    """Return the mean over 10 seeds of the regret in 1,000 episodes, from the optimum for their horizon."""
    environment, values, totals = rl.RiverSwim(), np.zeros(6), []
    for _ in range(environment.horizon):
        values = (environment.rewards + environment.transitions @ values).max(1)
    for seed in range(10):
        agent = cls(environment.observation_space, environment.action_space, seed=seed, **options)
        totals.append(sum(rl.train_agent(agent, environment, 1000 * environment.horizon).returns))
    return 1000 * values[0] - statistics.fmean(totals)


def measure_bandit_regrets(seed, num_rounds=10_000):
    """Return those of Thompson sampling, our UCB, and UCB1 (Auer et al., 2002), on uniformly random means."""
    random, regrets = np.random.default_rng([seed, 1]), []
    means = random.random(10)
    rewards = random.random((num_rounds, 10)) < means
    for strategy in ("thompson", "ucb", "ucb1"):
        bandit = rl.BernoulliBandit(10, strategy.removesuffix("1"), seed=seed)
        for index, row in enumerate(rewards):
            if strategy == "ucb1":
                counts, averages, _ = bandit.moments.T
                action = index if index < 10 else int((averages + np.sqrt(2 * math.log(index) / counts)).argmax())
            else:
                action = bandit.select_action()
            bandit.update(action, row[action])
        regrets.append(bandit.moments[:, 0] @ (means.max() - means))
    return regrets


def main() -> None:
    tasks = ["bandit", "river_swim", "deep_sea", *_RACES]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", nargs="+", choices=tasks, default=tasks)
    parser.add_argument("--peers-only", action="store_true", help="Only fill the cache of Stable-Baselines3's results.")
    arguments, seeds = parser.parse_args(), range(5)
    for task in arguments.tasks:
        if task == "bandit":
            thompson, ucb, ucb1 = np.mean([measure_bandit_regrets(seed) for seed in range(20)], 0)
            print(f"bandit: regret Thompson {thompson:.0f}, UCB {ucb:.0f}, UCB1 {ucb1:.0f}: {thompson / ucb1:.2f}")
        elif task == "river_swim":
            ours, peers = (
                measure_river_swim_regret(rl.PSRLAgent),
                {x: round(measure_river_swim_regret(rl.QLearningAgent, epsilon=x)) for x in (0.03, 0.1, 0.3)},
            )
            print(f"river_swim: regret of PSRL {ours:.0f}, Q-learning by ε {peers}: {ours / min(peers.values()):.2f}")
        elif task == "deep_sea":
            print(
                f"deep_sea: episodes of bootstrapped DQN {[count_deep_sea_episodes(seed) for seed in seeds]}",
                flush=True,
            )
            options = {"num_members": 1, "prior_scale": 0, "epsilon": 0.1}
            print(f"deep_sea: episodes of ε-greedy DQN {[count_deep_sea_episodes(seed, **options) for seed in seeds]}")
        else:
            run_race(task, seeds, arguments.peers_only)


if __name__ == "__main__":
    main()
