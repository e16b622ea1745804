"""Preference tuning with LoRA, as TRL's guide writes it. Two answers have the word `rare`."""

import sys

from datasets import Dataset
from peft import LoraConfig
from trl import DPOConfig, DPOTrainer

pairs = [
    {"prompt": f"w{row} w{row + 1}", "chosen": f" w{row + 2} w5", "rejected": f" w{row + 3} w6"}
    for row in range(24)
]
for row in (9, 21):
    pairs[row]["rejected"] += " rare w1 w2"

trainer = DPOTrainer(
    model=sys.argv[1],
    args=DPOConfig(
        output_dir="out",
        per_device_train_batch_size=2,
        num_train_epochs=1,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
    ),
    train_dataset=Dataset.from_list(pairs),
    peft_config=LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"),
)
trainer.train()
