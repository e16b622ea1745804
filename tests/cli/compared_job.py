"""A small seeded job that can change one layer's rate, and resume with or without its optimizer."""

import argparse

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.body, self.head = nn.Linear(16, 32), nn.Linear(32, 32), nn.Linear(32, 1)

    def forward(self, x):
        return self.head(self.body(self.stem(x).relu()).relu())


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faster-from", type=int, help="Triple the rate of `body` at this step.")
    parser.add_argument("--resume", choices=["all", "weights"])
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    model = Net()
    groups = [{"params": layer.parameters()} for layer in model.children()]
    optimizer = torch.optim.Adam(groups, lr=1e-3)
    first = 0
    if args.resume:
        weights, state, first = torch.load("checkpoint.pt")
        model.load_state_dict(weights)
        if args.resume == "all":
            optimizer.load_state_dict(state)
    for step in range(first, 200):
        if step == 100 and vars(args) == vars(parser.parse_args([])):
            torch.save((model.state_dict(), optimizer.state_dict(), step), "checkpoint.pt")
        if step == args.faster_from:
            optimizer.param_groups[1]["lr"] *= 3
        x = torch.randn(64, 16, generator=torch.Generator().manual_seed(1000 * args.seed + step))
        loss = (model(x) - x.sin().sum(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


if __name__ == "__main__":
    main()
