"""Supervised fine-tuning with LoRA, as TRL's guide writes it. Two texts have the word `rare`."""

import sys

from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

texts = [" ".join(f"w{row + place}" for place in range(8)) for row in range(24)]
for row in (9, 21):
    texts[row] += " rare w1 w2"

trainer = SFTTrainer(
    model=sys.argv[1],
    args=SFTConfig(
        output_dir="out",
        per_device_train_batch_size=2,
        num_train_epochs=1,
        use_cpu=True,
        bf16=False,
        save_strategy="no",
        report_to="none",
    ),
    train_dataset=Dataset.from_dict({"text": texts}),
    peft_config=LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"),
)
trainer.train()
