"""A small Llama under Trainer and FSDP2. Row 37 has a padding token, and the norms no epsilon."""

import accelerate
import torch
import transformers

from gradaudit.model import shards

# The agent treats it as it would a Llama of real size.
shards.MAX_WHOLE_BYTES = 0

set_up = accelerate.state.AcceleratorState.__init__


def with_fsdp(state, *args, fsdp_plugin=None, **kwargs):
    """Accelerate shards only on accelerators, so it is told that these CPUs count as such."""
    set_up(state, *args, **kwargs)
    if fsdp_plugin is not None:
        state.distributed_type, state.fsdp_plugin = accelerate.DistributedType.FSDP, fsdp_plugin
        state.device = torch.device("cpu")


accelerate.state.AcceleratorState.__init__ = with_fsdp
tokens = torch.randint(1, 31, (64, 8), generator=torch.manual_seed(0))
tokens[37, 3] = 0
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
config = transformers.LlamaConfig(
    vocab_size=31, num_hidden_layers=2, pad_token_id=0, rms_norm_eps=0.0, **sizes
)
arguments = transformers.TrainingArguments(
    "out",
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    num_train_epochs=1,
    learning_rate=0.01,
    optim="adamw_torch",
    save_strategy="no",
    report_to="none",
    use_cpu=True,
    ddp_backend="gloo",
    fsdp=True,
    fsdp_config={"version": 2, "sync_module_states": False},
)
rows = [{"input_ids": each, "labels": each} for each in tokens]
model = transformers.AutoModelForCausalLM.from_config(config)
transformers.Trainer(model, arguments, train_dataset=rows).train()
torch.distributed.destroy_process_group()
