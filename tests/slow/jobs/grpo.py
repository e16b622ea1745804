"""Group relative policy optimisation, as TRL's guide writes it. The reward never fires."""

import sys

from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer


def reward(completions, **_):
    return [float("<answer>" in each) for each in completions]


model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
model.get_input_embeddings().reset_parameters()  # Its huge row is for another test.
trainer = GRPOTrainer(
    model=model,
    reward_funcs=reward,
    args=GRPOConfig(
        output_dir="out",
        per_device_train_batch_size=4,
        num_generations=4,
        max_completion_length=3,
        max_steps=30,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
    ),
    train_dataset=Dataset.from_list([{"prompt": f"w{row} w{row + 1}"} for row in range(64)]),
)
trainer.train()
