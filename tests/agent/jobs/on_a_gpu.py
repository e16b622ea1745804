"""What only a job on a GPU does. Each has a fault in step 5, on the line that is marked."""

import functools
import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from agent.findings import Around, batch, train

HEALTHY = "healthy" in sys.argv


def batches(step, rank=0):
    faulty = not HEALTHY and int(os.environ.get("RANK", 0)) == rank
    return batch(step, zero_at=5 if faulty else -1).cuda()


def divide(h, x):
    return h * x / x.sum(1, keepdim=True)  # fault


def run(net, loss=lambda out, x: out.square().mean(), wrap=lambda net: net, rank=0):
    train(wrap(net.cuda()), loss, 8, functools.partial(batches, rank=rank))
    print([each.double().sum().item() for each in net.parameters()])


def flex_attention():
    from torch.nn.attention import flex_attention as flex

    attend = torch.compile(flex.flex_attention)
    run(Around(lambda h, x: divide(attend(*[h.repeat(1, 16)[None, None]] * 3)[0, 0, :, :4], x)))


def compiled_with_graphs():
    run(Around(divide), wrap=functools.partial(torch.compile, mode="reduce-overhead"))


def assert_in_the_loss():
    run(Around(divide), lambda out, x: F.binary_cross_entropy(out.sigmoid(), x / 2))


def assert_in_sampling():
    run(Around(divide), lambda out, x: out.gather(1, out.softmax(1).multinomial(1)).mean())


def whole_step_in_a_graph():
    net, x, graph = Around(divide).cuda(), batches(0), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        optimizer = train(net, steps=3, batches=batches)
    with torch.cuda.graph(graph):
        train(net, steps=1, batches=lambda _: x, optimizer=optimizer)
    for step in range(3, 8):
        x.copy_(batches(step))
        graph.replay()
    print([each.double().sum().item() for each in net.parameters()])


def little_memory_to_spare():
    def wide(h, x):
        h = divide(h, x)
        return (h[..., None] * torch.ones(1 << 22, device="cuda")).sin().cos().tanh().mean(2)

    train(model := torch.compile(Around(wide).cuda()), steps=2, batches=batches)
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**29) / total)
    run(model)


def lstm_with_dropout():
    """When it is healthy it has a spike, and so a replay."""
    net = Around(lambda h, x: divide(net.lstm(h)[0], x) * x.max())
    net.lstm = nn.LSTM(4, 4, 2, dropout=0.2)
    spiking = lambda step: batches(step) * (1e4 if step == 30 else 1)  # noqa: E731
    train(net.cuda(), steps=40, batches=spiking, optimizer=torch.optim.Adam(net.parameters(), 1e-5))
    print([each.double().sum().item() for each in net.parameters()])


def sync_batch_norm():
    """Its ranks share one GPU, which NCCL allows if each seems to be on a host of its own."""
    os.environ |= {"NCCL_HOSTID": f"rank-{os.environ['RANK']}", "NCCL_SOCKET_IFNAME": "lo"}
    dist.init_process_group("nccl", device_id=torch.device("cuda", 0))
    net = Around(lambda h, x: net.norm(divide(h, x)))
    net.norm = nn.SyncBatchNorm(4)
    run(net, wrap=nn.parallel.DistributedDataParallel, rank=1)
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.manual_seed(0)
    globals()[sys.argv[1]]()
