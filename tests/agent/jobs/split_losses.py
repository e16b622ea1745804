"""Losses that are split over two ranks, rightly and wrongly. Rank 0 writes what each was told."""

import json
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.nn
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

from agent.findings import read_findings, source_of
from agent.jobs.on_stacks import begin_afresh
from gradaudit.guard import ERRORS
from gradaudit.startup import patches

dist.init_process_group("gloo")
RANK = dist.get_rank()


def gathered(features):
    parts = [torch.empty_like(features) for _ in range(2)]
    dist.all_gather(parts, features)  # gather
    parts[RANK] = features
    return torch.cat(parts)


def contrast(queries, keys):
    return (queries @ keys.T).logsumexp(1).mean()


def own_loss_of_a_gather(out):
    return contrast(out, gathered(out))


def one_loss_of_a_gather(out):
    return contrast(everything := gathered(out), everything)


def one_loss_and_a_local_term(out):
    return one_loss_of_a_gather(out) + out.square().mean()


def one_loss_made_up_for(out):
    return 2 * one_loss_of_a_gather(out) + out.square().mean()


def head_after_a_gather(out, head):
    return contrast(everything := gathered(out) * head, everything)


def temperature_after_a_gather(out, head):
    return head_after_a_gather(out, head)


def probe_beside_a_gather(out, head):
    return one_loss_of_a_gather(out) + (out.detach() * head).square().mean()


def gather_with_a_gradient(out):
    return contrast(out, torch.cat(dist.nn.all_gather(out)))


def gather_of_detached_keys(out):
    return contrast(out, gathered(out.detach()))


def own_loss_of_a_sum(out):
    dist.all_reduce(total := out.sum(0))  # sum
    return (out - total / 32).pow(4).mean()


def one_loss_of_a_sum(out):
    dist.all_reduce(total := out.square().mean())
    return total / 2


def steadying_maximum(out):
    dist.all_reduce(largest := out.max().clone(), dist.ReduceOp.MAX)
    return (out - largest).softmax(1)[:, 0].mean()


def token_means(out, counts=(1, 16)):
    labels = torch.randint(4, (16,)).masked_fill(torch.arange(16) >= counts[RANK], -100)
    return F.cross_entropy(out, labels)  # mean


def even_token_means(out):
    return token_means(out, (15, 15))


def masked_means(out):
    mask = torch.arange(16) < (1, 16)[RANK]
    terms = out.log_softmax(1).gather(1, torch.randint(4, (16, 1)))[:, 0]
    return -(terms * mask).sum() / mask.sum()  # mean


def masked_sums(out):
    return -(out.log_softmax(1)[:, 0] * (torch.arange(16) < (1, 16)[RANK])).sum() / 8.5


def clip_by_hand(model, shared=False):
    gradients = [each.grad for each in model.parameters() if each.grad is not None]
    squares = sum(each.square().sum() for each in gradients)
    if shared:
        dist.all_reduce(squares)
    for each in gradients:
        each.mul_(1e-3 / squares.sqrt())  # clip


def clip_by_hand_and_whole(model):
    clip_by_hand(model, shared=True)


def clamp_by_hand(model):
    for each in model.parameters():
        if each.grad is not None:
            each.grad.clamp_(-1e-4, 1e-4)


def clip_by_shard(model):
    nn.utils.clip_grad_norm_(model.parameters(), 1e-3)  # clip


def clip_by_whole(model):
    model.clip_grad_norm_(1e-3)


class Net(nn.Sequential):
    """Its head is for the loss to use."""

    def __init__(self, head):
        super().__init__(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
        self.head = nn.Parameter(torch.ones(head)) if head else None


def run(name, loss, clip=None, head=0):
    begin_afresh()
    os.environ["GRADAUDIT_DIR"] = str(folder := Path(f"{name}-{RANK}"))
    patches.install(automatic=True)
    torch.manual_seed(0)
    net, cpu = Net(head), torch.device("cpu")
    model = (
        FullyShardedDataParallel(net, device_id=cpu, use_orig_params=clip is not clip_by_shard)
        if clip
        else nn.parallel.DistributedDataParallel(net)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    torch.manual_seed(RANK + 1)
    for _ in range(8):
        optimizer.zero_grad()
        loss(model(torch.randn(16, 4)), *[net.head] * bool(head)).backward()
        if clip:
            clip(model)
        optimizer.step()
    patches.uninstall()
    dist.barrier()
    assert ERRORS.count == 0
    alarms = [each for _, each in read_findings(folder) if each.severity != "info"]
    return [[each.kind, source_of(each.cause.site).rpartition("# ")[2]] for each in alarms]


LOSSES = [
    own_loss_of_a_gather,
    one_loss_of_a_gather,
    gather_with_a_gradient,
    gather_of_detached_keys,
    one_loss_and_a_local_term,
    one_loss_made_up_for,
    masked_means,
    masked_sums,
]
LOSSES += [own_loss_of_a_sum, one_loss_of_a_sum, steadying_maximum, token_means, even_token_means]
results = {loss.__name__: run(loss.__name__, loss) for loss in LOSSES}
HEADS = {head_after_a_gather: 4, temperature_after_a_gather: 1, probe_beside_a_gather: 4}
results |= {loss.__name__: run(loss.__name__, loss, head=head) for loss, head in HEADS.items()}
for clip in (clip_by_shard, clip_by_whole, clip_by_hand, clip_by_hand_and_whole, clamp_by_hand):
    results[clip.__name__] = run(clip.__name__, even_token_means, clip)
if RANK == 0:
    Path("results.json").write_text(json.dumps(results))
dist.destroy_process_group()
