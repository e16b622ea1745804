"""A job that resumes from its checkpoint. At step 23, rank 1 meets a text with no tokens."""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from model import Classifier
from torch.nn.parallel import DistributedDataParallel


def load_batch(rank, step):
    generator = torch.Generator().manual_seed(1000 * rank + step)
    tokens = torch.randint(1, 100, (8, 12), generator=generator)
    if (rank, step) == (1, 23):
        tokens[5] = 0
    return tokens, tokens[:, 0] % 2


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--checkpoint", default="step20.pt")
    args, _ = parser.parse_known_args()
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    classifier = Classifier()
    optimizer = torch.optim.AdamW(classifier.parameters(), lr=0.01)
    start = 20 if os.path.exists(args.checkpoint) else 0
    if start:
        weights, state = torch.load(args.checkpoint)
        classifier.load_state_dict(weights)
        optimizer.load_state_dict(state)
    model = DistributedDataParallel(classifier)
    for step in range(start, args.steps):
        tokens, labels = load_batch(dist.get_rank(), step)
        loss = F.cross_entropy(model(tokens), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step + 1 == 20 and dist.get_rank() == 0:
            torch.save((classifier.state_dict(), optimizer.state_dict()), args.checkpoint)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
