"""A small Llama under Hugging Face's trainers. Usage: trainer_on_a_stack.py TRAINER STACK

Unless HEALTHY is set, rank 1 meets a padding token in its step 2. That embedding is 0, and so is
the norms' epsilon.
"""

import json
import os
import sys
from pathlib import Path

import accelerate
import torch
import torch.distributed as dist
import transformers
from torch.utils.data import DataLoader, SequentialSampler

from gradaudit.model import shards
from gradaudit.torch_internals.tensors import local_part

RANK = int(os.environ["RANK"])
TRAINER, STACK = sys.argv[-2:]  # DeepSpeed's launcher puts an argument before them.
TOKENS = torch.randint(1, 32, (16, 8), generator=torch.Generator().manual_seed(RANK))
if RANK == 1 and not os.environ.get("HEALTHY"):
    TOKENS[9, 3] = 0
shards.MAX_WHOLE_BYTES = 0  # The agent replays it as it would a Llama of real size.


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=32, num_hidden_layers=2, pad_token_id=0, rms_norm_eps=0.0, **sizes
    )
    return transformers.AutoModelForCausalLM.from_config(config)  # Under ZeRO 3, in `zero.Init`.


def deepspeed_config():
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Gloo needs no compiler.
    sharding = {"reduce_bucket_size": 1000, "stage3_param_persistence_threshold": 20}
    return {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 2,
        "zero_optimization": {"stage": int(STACK[-1]), "allgather_bucket_size": 1000, **sharding},
    }


def fsdp_arguments():
    """Accelerate shards only on accelerators, so it is told that these CPUs count as such."""
    set_up = accelerate.state.AcceleratorState.__init__

    def with_fsdp(state, *args, fsdp_plugin=None, **kwargs):
        set_up(state, *args, **kwargs)
        if fsdp_plugin is not None:
            state.distributed_type, state.fsdp_plugin = accelerate.DistributedType.FSDP, fsdp_plugin
            state.device = torch.device("cpu")

    accelerate.state.AcceleratorState.__init__ = with_fsdp
    config = {"version": int(STACK[-1]), "sync_module_states": False}
    return {"fsdp": True, "fsdp_config": config, "use_cpu": True, "ddp_backend": "gloo"}


def trainer():
    class OwnRecordsInOrder(transformers.Trainer):
        def get_train_dataloader(self):
            records = [{"input_ids": each, "labels": each} for each in TOKENS]
            return DataLoader(records, 2, sampler=SequentialSampler(records))

    arguments = transformers.TrainingArguments(
        "out",
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        num_train_epochs=1,
        optim="adamw_torch",
        save_strategy="no",
        report_to="none",
        **fsdp_arguments() if "fsdp" in STACK else {"deepspeed": deepspeed_config()},
    )
    OwnRecordsInOrder(model := llama(), arguments).train()
    return model


def accelerator():
    plugin = accelerate.DeepSpeedPlugin(hf_ds_config=deepspeed_config())
    driver, net = accelerate.Accelerator(deepspeed_plugin=plugin), llama()
    model, optimizer = driver.prepare(net, torch.optim.AdamW(net.parameters()))
    for tokens in TOKENS.split(2):
        with driver.accumulate(model):
            driver.backward(model(tokens, labels=tokens).loss)
            optimizer.step()
            optimizer.zero_grad()
    return net


trained = globals()[TRAINER]()
weights = [local_part(getattr(each, "ds_tensor", each)).tolist() for each in trained.parameters()]
Path(f"weights-{RANK}.json").write_text(json.dumps(weights))
dist.barrier()
dist.destroy_process_group()
