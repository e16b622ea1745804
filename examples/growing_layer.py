"""A run that looks well until it overflows, long after one block began to grow.

A schedule gives that block's weight decay the wrong sign. Normalisation hides the growth from the
loss for two hundred steps. `gradaudit ui` shows it at a glance.
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

WIDTH = 32


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(8, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(5)))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, 4)

    def forward(self, x):
        return self.head(self.norm(self.blocks(self.stem(x))))


def main():
    torch.manual_seed(0)
    points = torch.randn(48_000, 8)
    labels = (points[:, :4] + 0.5 * torch.randn(len(points), 4)).argmax(-1)
    model = Net()
    groups = [{"params": part.parameters()} for part in (*model.blocks, model.stem, model.head)]
    optimizer = torch.optim.AdamW([*groups, {"params": model.norm.parameters()}], lr=1e-3)
    checkpoints = Path("checkpoints")
    checkpoints.mkdir(exist_ok=True)
    for step, (x, y) in enumerate(DataLoader(TensorDataset(points, labels), batch_size=64)):
        if step == 300:
            optimizer.param_groups[3]["weight_decay"] = -20.0
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if not loss.isfinite():
            break
        if step % 125 == 124:
            torch.save(model.state_dict(), checkpoints / f"step-{step + 1}.pt")
            print(f"step {step:3} loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
