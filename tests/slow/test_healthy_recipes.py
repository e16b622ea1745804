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


def digits():
    """The 1,797 handwritten digits of Alpaydin and Kaynak, which come with scikit-learn."""
    images, labels = pytest.importorskip("sklearn.datasets").load_digits(return_X_y=True)
    return torch.tensor(images, dtype=torch.float32) / 16, torch.tensor(labels)


def batches(count, size):
    epochs = (torch.randperm(count).split(size) for _ in itertools.count())
    return itertools.islice(itertools.chain.from_iterable(epochs), STEPS)


def convnet():
    """Until it has learnt the digits by heart, with a last batch of five in each epoch."""
    images, labels = digits()
    model = nn.Sequential(
        *(nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        nn.Linear(144, 10),
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.03, momentum=0.9, weight_decay=5e-4)
    for rows in batches(len(images), 32):
        update(optimizer, F.cross_entropy(model(images[rows]), labels[rows]))


def perceptron(inputs, outputs):
    hidden = (nn.Linear(inputs, 64), nn.LeakyReLU(0.2), nn.Linear(64, 64), nn.LeakyReLU(0.2))
    return nn.Sequential(*hidden, nn.Linear(64, outputs))


def gan():
    images, _ = digits()
    maker, critic = perceptron(8, 64).append(nn.Sigmoid()), perceptron(64, 1)
    ours, theirs = (torch.optim.Adam(x.parameters(), 1e-3, (0.5, 0.999)) for x in (maker, critic))
    for rows in batches(len(images), 64):
        real, fake = images[rows], maker(torch.randn(len(rows), 8))
        update(theirs, (F.softplus(-critic(real)) + F.softplus(critic(fake.detach()))).mean())
        update(ours, F.softplus(-critic(fake)).mean())


def policy_gradient():
    """REINFORCE on Gymnasium's CartPole, with a summed loss over episodes of up to 60 moves."""
    world = pytest.importorskip("gymnasium").make("CartPole-v1", max_episode_steps=60)
    policy = perceptron(4, 2)
    optimizer = torch.optim.Adam(policy.parameters(), 3e-4)
    for episode in range(STEPS):
        state, states, actions, ends = world.reset(seed=episode)[0], [], [], ()
        while not any(ends):
            states.append(torch.from_numpy(state))
            with torch.no_grad():
                actions.append(int(policy(states[-1]).softmax(0)[1] > torch.rand(())))
            state, _, *ends, _ = world.step(actions[-1])
        returns = (0.99 ** torch.arange(len(actions))).cumsum(0).flip(0)
        choice = torch.distributions.Categorical(logits=policy(torch.stack(states)))
        advantages = (returns - returns.mean()) / returns.std()
        update(optimizer, -(choice.log_prob(torch.tensor(actions)) * advantages).sum())


def autoencoder():
    """A variational one with a summed loss, whose divergence term is warmed up."""
    images, _ = digits()
    encoder, decoder = perceptron(64, 8), perceptron(4, 64)
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 1e-3)
    for step, rows in enumerate(batches(len(images), 32)):
        mean, log_variance = encoder(images[rows]).chunk(2, 1)
        made = decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp())
        error = F.binary_cross_entropy_with_logits(made, images[rows], reduction="sum")
        divergence = (mean**2 + log_variance.exp() - log_variance - 1).sum() / 2
        update(optimizer, error + min(1, step / 500) * divergence)


@pytest.mark.parametrize("recipe", [language_model, convnet, gan, policy_gradient, autoencoder])
def test_a_healthy_recipe_raises_nothing(alone, recipe):  # noqa: F811
    torch.set_num_threads(1)
    recipe()
    assert [(each.kind, each.step, each.summary) for each in alone.findings()] == []
