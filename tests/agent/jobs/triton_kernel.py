"""A Triton kernel divides a row of zeros by its length. With no GPU, Triton interprets it."""

import torch
import triton
import triton.language as tl

import gradaudit


@triton.jit
def normalise(rows, results, WIDTH: tl.constexpr):
    at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    values = tl.load(rows + at)
    tl.store(results + at, values / tl.sqrt(tl.sum(values * values)))


class Net(torch.nn.Linear):
    def forward(self, x):
        unit = torch.empty_like(x)
        normalise[(len(x),)](x, unit, x.shape[1])
        return super().forward(unit)


with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
    net, x = Net(8, 1), torch.ones(4, 8)
x[2] = 0
with gradaudit.attach(net):
    net(x).sum().backward()
