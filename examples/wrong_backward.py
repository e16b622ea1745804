"""A plain script whose loss falls although its gradient is wrong.

The backward of its activation lacks a term: the slope is `s + x * s * (1 - s)`, and not `s`.
"""

import torch
import torch.nn.functional as F
from torch import nn


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * torch.sigmoid(x)

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        s = torch.sigmoid(x)
        return gradient * s


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(8, 32), nn.Linear(32, 1)

    def forward(self, x):
        return self.head(Swish.apply(self.hidden(x)))


def main():
    torch.manual_seed(0)
    model = Regressor()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for step in range(200):
        x = torch.randn(64, 8)
        loss = F.mse_loss(model(x), x[:, :1].sin())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 0:
            print(f"step {step:3} loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
