"""A language model with fused kernels, for 20 updates. Usage: job.py VARIANT

After each backward it writes down its peak memory, since `gradaudit check` ends it without notice.
"""

import resource
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

VARIANT, WIDTH, WORDS = sys.argv[1], 256, 4096


class SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, value):
        ctx.save_for_backward(gate, value)
        return F.silu(gate) * value

    @staticmethod
    def backward(ctx, upstream):
        gate, value = ctx.saved_tensors
        share = gate.sigmoid()
        return upstream * value * share * (1 + gate * (1 - share)), upstream * gate * share


class CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, labels):
        ctx.save_for_backward(logits, labels)
        return F.cross_entropy(logits, labels)

    @staticmethod
    def backward(ctx, upstream):
        logits, labels = ctx.saved_tensors
        gradient = logits.softmax(-1)
        gradient[torch.arange(len(labels)), labels] -= 1
        return gradient.mul_(upstream / len(labels)), None


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return (
            checkpoint(self.run, x, use_reentrant=False)
            if VARIANT == "checkpointed"
            else self.run(x)
        )

    def run(self, x):
        x = x + F.scaled_dot_product_attention(*self.qkv(self.norm(x)).chunk(3, -1), is_causal=True)
        gate, value = self.up(self.norm(x)).chunk(2, -1)
        return x + self.down(
            SwiGlu.apply(gate, value) if VARIANT == "kernels" else F.silu(gate) * value
        )


blocks = (Block() for _ in range(6))
model = nn.Sequential(nn.Embedding(WORDS, WIDTH), *blocks, nn.Linear(WIDTH, WORDS))
if VARIANT == "compiled":
    model = torch.compile(model, backend="aot_eager")
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
loss_of = CrossEntropy.apply if VARIANT == "kernels" else F.cross_entropy
for _ in range(20):
    tokens = torch.randint(WORDS, (8, 128))
    loss_of(model(tokens).flatten(0, 1), tokens.roll(-1).flatten()).backward()
    Path("peak").write_text(str(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))
    optimizer.step()
    optimizer.zero_grad()
