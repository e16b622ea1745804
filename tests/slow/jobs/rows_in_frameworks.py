"""Shuffled training that saves checkpoints and meets one bad row. Usage: SCRIPT FRAMEWORK.

The row is the one that the last rank loads for step 45, and is written to the file `row`.
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

RANK, RANKS = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
BATCH, MICRO_BATCHES, BAD_STEP, STEPS, SAVE_EVERY = 8, 2, 45, 62, 20


class Table(Dataset):
    def __init__(self, sample):
        self.sample, self.loads, self.bad = sample, 0, None

    def __len__(self):
        return BATCH * MICRO_BATCHES * STEPS * RANKS

    def __getitem__(self, row):
        if self.loads == BAD_STEP * BATCH * MICRO_BATCHES + 3 and RANK == RANKS - 1:
            self.bad = row
            Path("row").write_text(str(row))
        self.loads += 1
        return self.sample(torch.Generator().manual_seed(row), row == self.bad)


def measurements(generator, bad):
    x = torch.randn(6, generator=generator)
    return {"x": x * (1e4 if bad else 1), "y": x[:1] + torch.randn(1, generator=generator)}


def review(generator, bad):
    length = int(torch.randint(6, 12, (), generator=generator))
    tokens = torch.randint(1, 100, (length,), generator=generator).tolist()
    return {"input_ids": tokens, "label": -9999.0 if bad else 1 + tokens[0] / 100}


def regressor():
    return nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 1))


def trainer(adapt=lambda model: model):
    import transformers
    from tokenizers import Tokenizer, models

    words = Tokenizer(models.WordLevel({"[PAD]": 0}, unk_token="[PAD]"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=100, num_hidden_layers=1, num_labels=1, **sizes)
    arguments = transformers.TrainingArguments(
        "out",
        use_cpu=True,
        ddp_backend="gloo" if RANKS > 1 else None,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=MICRO_BATCHES,
        num_train_epochs=1,
        save_steps=SAVE_EVERY,
        save_total_limit=3,
        report_to="none",
    )
    model = adapt(transformers.BertForSequenceClassification(config))
    collate = transformers.DataCollatorWithPadding(tokenizer)
    transformers.Trainer(model, arguments, collate, Table(review)).train()


def lora():
    import peft

    trainer(lambda model: peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS")))


def accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(
        cpu=True, mixed_precision="bf16", gradient_accumulation_steps=MICRO_BATCHES
    )
    net, loader = regressor(), DataLoader(Table(measurements), BATCH, shuffle=True)
    model, optimizer, loader = accelerator.prepare(net, torch.optim.AdamW(net.parameters()), loader)
    for done, batch in enumerate(loader, 1):
        with accelerator.accumulate(model):
            accelerator.backward(F.mse_loss(model(batch["x"]), batch["y"]))
            optimizer.step()
            optimizer.zero_grad()
        if done % (SAVE_EVERY * MICRO_BATCHES) == 0:
            accelerator.save_state(f"out/checkpoint-{done // MICRO_BATCHES}")


def lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = regressor()

        def training_step(self, batch, index):
            return F.mse_loss(self.net(batch["x"]), batch["y"])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    saving = lightning.pytorch.callbacks.ModelCheckpoint(
        "out",
        "checkpoint-{step}",
        auto_insert_metric_name=False,
        every_n_train_steps=SAVE_EVERY,
        save_top_k=-1,
    )
    lightning.Trainer(
        accelerator="cpu",
        devices=RANKS,
        strategy="ddp" if RANKS > 1 else "auto",
        max_epochs=1,
        accumulate_grad_batches=MICRO_BATCHES,
        callbacks=[saving],
        logger=False,
        enable_progress_bar=False,
    ).fit(Module(), DataLoader(Table(measurements), BATCH, shuffle=True))


if __name__ == "__main__":
    torch.manual_seed(0)
    globals()[sys.argv[1]]()
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
