"""One layer's weights grow until float16 overflows. Its name and the line at fault hold markup."""

import torch
from torch import nn

GROWING = "<img src=x onerror=alert(1)>&amp;#?"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        names = ("first", "second", GROWING, "fourth", "fifth")
        self.layers = nn.ModuleDict({name: nn.Linear(8, 8, bias=False) for name in names})

    def forward(self, x):
        for layer in self.layers.values():
            x = layer(x).half().float()  # </mark></pre><script>alert(2)</script>
            x = x / x.std()
        return x


def main():
    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for step in range(400):
        x = torch.randn(16, 8)
        loss = (model(x) - x).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if not loss.isfinite():
            break
        if step == 99:
            torch.save(model.state_dict(), "step-100.pt")
        if step >= 120:
            model.layers[GROWING].weight.data *= 1.15


if __name__ == "__main__":
    main()
