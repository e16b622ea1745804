"""A classifier that averages the tokens which its mask lets through."""

from torch import nn


class MeanPool(nn.Module):
    def __init__(self, eps=0.0):
        super().__init__()
        self.eps = eps

    def forward(self, hidden, mask):
        return (hidden * mask).sum(1) / (mask.sum(1) + self.eps)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(100, 16)
        self.pool = MeanPool()
        self.head = nn.Linear(16, 2)

    def forward(self, tokens):
        mask = (tokens != 0).unsqueeze(-1).float()
        return self.head(self.pool(self.embed(tokens), mask))
