"""stable-baselines3. In the second rollout, one observation is all zeros."""

import gymnasium
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor


class Sensor(gymnasium.ObservationWrapper):
    readings = 0

    def observation(self, observation):
        self.readings += 1
        return observation * np.float32(self.readings != 50)


class Features(BaseFeaturesExtractor):
    def __init__(self, space, eps=0.0):
        super().__init__(space, 8)
        self.linear, self.eps = torch.nn.Linear(3, 8, bias=False), eps

    def forward(self, observations):
        hidden = self.linear(observations)
        length = (hidden.square().sum(1, keepdim=True) + self.eps).sqrt()
        return hidden / length


settings = {"features_extractor_class": Features}
world = Sensor(gymnasium.make("Pendulum-v1"))
PPO("MlpPolicy", world, n_steps=32, batch_size=8, n_epochs=1, policy_kwargs=settings).learn(96)
