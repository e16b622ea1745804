"""A script with a fault, and the parts of it that the tests edit."""

# Row 21 is all zeros, and comes in step 2.
SCRIPT = """
import os
import sys
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Net(nn.Module):
    def __init__(self, eps=0.0):
        super().__init__()
        self.eps = eps
        self.register_buffer("floor", torch.zeros(()))
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 4))

    def forward(self, x):
        return self.layers(x) * x / (x.sum(1, keepdim=True) + self.eps + self.floor)


class Table(Dataset):
    def __init__(self):
        self.rows = torch.rand(32, 4, generator=torch.Generator().manual_seed(0)) + 0.5
        self.rows[21] = 0

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index], index % 4


def collate(samples):
    return torch.stack([x for x, _ in samples]), torch.tensor([y for _, y in samples])


def main():
    model = Net(*map(float, sys.argv[1:]))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for step, (x, y) in enumerate(DataLoader(Table(), 8, collate_fn=collate)):
        out = model(x)
        loss = nn.functional.cross_entropy(out, y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        torch.save(model.state_dict(), "last.pt")


if __name__ == "__main__":
    main()
"""
LOOP = "enumerate(DataLoader(Table(), 8, collate_fn=collate))"
WRONG = ("self.eps + self.floor", "self.eps * 2 + self.floor")
RIGHT = ("self.eps + self.floor", "self.eps + 1 + self.floor")
CALL = "        out = model(x)\n"
LOSS = "nn.functional.cross_entropy(out, y)"
UPDATE = "        optimizer.step()\n"


def changed(source, *edits):
    for old, new in edits:
        assert old in source, old
        source = source.replace(old, new)
    return source


HEALTHY_ROWS = changed(SCRIPT, ("self.rows[21] = 0", "pass"))
