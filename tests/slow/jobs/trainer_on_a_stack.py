"""Hugging Face's Trainer with DeepSpeed. Usage: trainer_on_a_stack.py STAGE."""

import os
import sys

import deepspeed
import transformers
from torch.utils.data import SequentialSampler

from agent.jobs.frameworks import RECORDS, Net


class InOrder(transformers.Trainer):
    def _get_train_sampler(self, *args, **kwargs):
        return SequentialSampler(self.train_dataset)


deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Gloo needs no compiler.
arguments = transformers.TrainingArguments(
    "out",
    per_device_train_batch_size=2,
    num_train_epochs=1,
    optim="adamw_torch",
    save_strategy="no",
    report_to="none",
    deepspeed={
        "train_micro_batch_size_per_gpu": "auto",
        "zero_optimization": {"stage": int(sys.argv[1]), "reduce_bucket_size": 1000},
    },
)
# On CPUs, Trainer does not deal the records out among DeepSpeed's ranks.
own = RECORDS[int(os.environ["RANK"]) :: 2]
InOrder(Net(), arguments, train_dataset=[{"x": each} for each in own]).train()
