"""One of Stable-Baselines3's algorithms for 2,000 updates."""

import sys

import torch
from stable_baselines3 import DQN, PPO, SAC

torch.set_num_threads(1)
name, seed = sys.argv[1], int(sys.argv[2])
if name == "PPO":  # Each rollout is 10 epochs of 4 batches.
    PPO("MlpPolicy", "CartPole-v1", seed=seed, n_steps=256).learn(50 * 256)
elif name == "DQN":  # It waits for 100 moves, and then updates after every fourth.
    DQN("MlpPolicy", "CartPole-v1", seed=seed, target_update_interval=1000).learn(8100)
else:
    small = {"batch_size": 64, "policy_kwargs": {"net_arch": [64, 64]}}
    SAC("MlpPolicy", "Pendulum-v1", seed=seed, **small).learn(2100)
