"""The same small training under each framework. Usage: frameworks.py FRAMEWORK.

Rank 1 meets one bad record, in its step 2, unless HEALTHY is set.
"""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, SequentialSampler

from agent.findings import Around

RANKS = 1 if os.environ.get("ALONE") else 2
torch.manual_seed(0)
RECORDS = torch.rand(16, 4) + 0.5
if not os.environ.get("HEALTHY"):
    RECORDS[11] = 0


def divide(h, x):
    return h * x / x.sum(1, keepdim=True)  # fault


class Net(Around):
    def __init__(self):
        super().__init__(divide)

    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}


def loader():
    sampler = DistributedSampler(RECORDS, shuffle=False) if RANKS > 1 else None
    return DataLoader(RECORDS, 2, sampler=sampler)


def trainer(net):
    import transformers

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *args, **kwargs):
            return SequentialSampler(self.train_dataset)

    arguments = transformers.TrainingArguments(
        "out",
        use_cpu=True,
        ddp_backend="gloo" if RANKS > 1 else None,
        per_device_train_batch_size=2,
        num_train_epochs=1,
        save_strategy="no",
        report_to="none",
    )
    InOrder(net, arguments, train_dataset=[{"x": each} for each in RECORDS]).train()


def accelerate(net):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=2)
    optimizer = torch.optim.AdamW(net.parameters())
    model, optimizer, batches = accelerator.prepare(net, optimizer, DataLoader(RECORDS))
    for x in batches:
        with accelerator.accumulate(model):
            accelerator.backward(model(x)["loss"])
            optimizer.step()
            optimizer.zero_grad()


def lightning(net, manual=False):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net
            self.automatic_optimization = not manual

        def training_step(self, x, index):
            loss = self.net(x)["loss"]
            self.log("loss", loss, on_epoch=True, sync_dist=True)
            if manual:
                self.optimizers().zero_grad()
                self.manual_backward(loss)
                self.optimizers().step()
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

        def train_dataloader(self):
            return loader()

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    spread = {"devices": RANKS, "strategy": "ddp" if RANKS > 1 else "auto"}
    lightning.Trainer(accelerator="cpu", max_epochs=1, **spread, **quiet).fit(Module())


def lightning_manual(net):
    lightning(net, manual=True)


def inductor(net):
    dist.init_process_group("gloo")
    model = torch.compile(torch.nn.parallel.DistributedDataParallel(net))
    optimizer = torch.optim.AdamW(model.parameters())
    for x in loader():
        optimizer.zero_grad()
        model(x)["loss"].backward()
        optimizer.step()


if __name__ == "__main__":
    globals()[sys.argv[1]](net := Net())
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    result = {"weights": [each.tolist() for each in net.parameters()], "graphs": graphs}
    Path(f"result-{dist.get_rank()}.json").write_text(json.dumps(result))
    dist.barrier()
    dist.destroy_process_group()
