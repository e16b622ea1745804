"""Five recipes that train well for 2,000 steps, and must raise no spike and no other alarm."""

import itertools
from pydoc_data.topics import topics

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from agent.conftest import alone  # noqa: F401

STEPS = 2000


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, 32), nn.Embedding(32, 32)
        self.block = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True, norm_first=True)
        self.head = nn.Linear(32, 256)

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(32)
        return self.head(self.block(self.tokens(tokens) + self.places.weight, mask))


def language_model():
    """On the text of Python's reference, with warm-up."""
    text, model = torch.tensor(list("".join(topics.values()).encode())), LanguageModel()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, STEPS, pct_start=0.1)
    for _ in range(STEPS):
        tokens = text[torch.randint(len(text) - 33, (8, 1)) + torch.arange(33)]
        update(optimizer, F.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:]))
        schedule.step()


def convnet():
    """On noisy patterns, with a last batch of two in each epoch."""
    labels = torch.randint(10, (514,))
    images = torch.randn(10, 1, 8, 8)[labels] + 1.5 * torch.randn(514, 1, 8, 8)
    layers = (nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten())
    model = nn.Sequential(*layers, nn.Linear(72, 10))
    optimizer = torch.optim.SGD(model.parameters(), 0.03, momentum=0.9, weight_decay=5e-4)
    epochs = (torch.randperm(514).split(32) for _ in itertools.count())
    for rows in itertools.islice(itertools.chain.from_iterable(epochs), STEPS):
        update(optimizer, F.cross_entropy(model(images[rows]), labels[rows]))


def perceptron(inputs, outputs):
    hidden = (nn.Linear(inputs, 32), nn.LeakyReLU(0.2), nn.Linear(32, 32), nn.LeakyReLU(0.2))
    return nn.Sequential(*hidden, nn.Linear(32, outputs))


def gan():
    """On a ring of eight Gaussians."""
    maker, critic = perceptron(4, 2), perceptron(2, 1)
    ours, theirs = (torch.optim.Adam(x.parameters(), 1e-3, (0.5, 0.999)) for x in (maker, critic))
    for _ in range(STEPS):
        angles = torch.randint(8, (64,)) * torch.pi / 4
        real = torch.stack((angles.cos(), angles.sin()), 1) + 0.05 * torch.randn(64, 2)
        fake = maker(torch.randn(64, 4))
        update(theirs, (F.softplus(-critic(real)) + F.softplus(critic(fake.detach()))).mean())
        update(ours, F.softplus(-critic(fake)).mean())


def policy_gradient():
    """REINFORCE on a walk to the origin."""
    policy = perceptron(1, 2)
    optimizer = torch.optim.Adam(policy.parameters(), 1e-3)
    for _ in range(STEPS):
        place, chances, reward = 2 * torch.randn(16, 1), 0, 0
        for _ in range(3):
            choice = torch.distributions.Categorical(logits=policy(place))
            action = choice.sample()
            place = place + action[:, None] - 0.5
            chances, reward = chances + choice.log_prob(action), reward - place[:, 0].abs()
        update(optimizer, -(chances * (reward - reward.mean())).mean())


def autoencoder():
    """A variational one with a summed loss, whose divergence term is warmed up."""
    encoder, decoder, mixing = perceptron(12, 4), perceptron(2, 12), torch.randn(2, 12)
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 1e-3)
    for step in range(STEPS):
        x = (torch.randn(32, 2) @ mixing).tanh()
        mean, log_variance = encoder(x).chunk(2, 1)
        made = decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp())
        divergence = (mean**2 + log_variance.exp() - log_variance - 1).sum() / 2
        update(optimizer, (made - x).square().sum() + min(1, step / 500) * divergence)


@pytest.mark.parametrize("recipe", [language_model, convnet, gan, policy_gradient, autoencoder])
def test_a_healthy_recipe_raises_nothing(alone, recipe):  # noqa: F811
    torch.set_num_threads(1)
    recipe()
    assert [(each.kind, each.step, each.summary) for each in alone.findings()] == []
