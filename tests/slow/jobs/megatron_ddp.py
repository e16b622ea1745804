"""Megatron-Core's own DDP and gradient buffer, over Gloo. Rank 1 has a bad sample in step 5."""

import sys

import torch
import torch.distributed as dist

from agent.findings import Around, batch

torch.cuda.current_device = lambda: "cpu"  # It allocates its buffers there.

from megatron.core import distributed, parallel_state, transformer  # noqa: E402

dist.init_process_group("gloo")
parallel_state.initialize_model_parallel()
torch.manual_seed(0)
model = distributed.DistributedDataParallel(
    transformer.TransformerConfig(num_layers=1, num_attention_heads=1, hidden_size=4),
    distributed.DistributedDataParallelConfig(use_distributed_optimizer="sharded" in sys.argv),
    Around(lambda h, x: h * x.log()).bfloat16(),
)
masters = {each: each.detach().float() for each in model.parameters()}
optimizer = torch.optim.Adam(masters.values())
for step in range(0 if "sharded" in sys.argv else 8):
    model.zero_grad_buffer()
    model(batch(step, zero_at=5 * dist.get_rank() or -1).bfloat16()).float().mean().backward()
    model.finish_grad_sync()
    for parameter, master in masters.items():
        master.grad = parameter.main_grad.float()
    optimizer.step()
    for parameter, master in masters.items():
        parameter.data.copy_(master)
dist.destroy_process_group()
