"""A small language model, some of whose documents are corrupt. It writes a digest of its weights.

With `by-hand` it leaves out the steps that have one, which is what `--on-spike skip` must equal.
"""

import hashlib
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

CORRUPT = (493, 650, 807)
BATCH, WORDS = 4, 512


def train(by_hand):
    torch.manual_seed(0)
    documents = torch.randint(WORDS, (960, 257))
    documents[list(CORRUPT)] = 7
    net = nn.Sequential(nn.Embedding(WORDS, 16), nn.LayerNorm(16), nn.Linear(16, WORDS))
    model = DistributedDataParallel(net)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    loader = DataLoader(documents, BATCH, sampler=DistributedSampler(documents, shuffle=False))
    left_out = {row // (BATCH * dist.get_world_size()) for row in CORRUPT if by_hand}
    for step, tokens in enumerate(loader):
        optimizer.zero_grad()
        F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()).backward()
        if step not in left_out:
            optimizer.step()
        if step == 49 and dist.get_rank() == 0:
            torch.save(net.state_dict(), "step-50.pt")
    values = torch.cat([each.detach().flatten() for each in net.parameters()]).tolist()
    return hashlib.sha256(repr(values).encode()).hexdigest()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    Path(f"{sys.argv[1]}-{dist.get_rank()}").write_text(train(sys.argv[1] == "by-hand"))
    dist.destroy_process_group()
