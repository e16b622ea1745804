"""Healthy training with LoRA under real trainers. Usage: healthy_trainers.py TRAINER MODEL"""

import random
import sys

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

dice = random.Random(0)
model = AutoModelForCausalLM.from_pretrained(sys.argv[2])
model.get_input_embeddings().reset_parameters()  # Its huge row is for another test.
tokenizer = AutoTokenizer.from_pretrained(sys.argv[2])
lora = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
SETTINGS = {
    "output_dir": "out",
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 2,
    "max_steps": 25,
    "use_cpu": True,
    "report_to": "none",
}


def words():
    return "".join(f" w{dice.randrange(2000)}" for _ in range(dice.randint(3, 12)))


def train(trainer, config, columns, **more):
    rows = Dataset.from_list([{each: words() for each in columns} for _ in range(256)])
    parts = {"processing_class": tokenizer, "train_dataset": rows, "peft_config": lora}
    trainer(model=model, args=config, **parts, **more).train()


def sft():
    from trl import SFTConfig, SFTTrainer

    train(SFTTrainer, SFTConfig(**SETTINGS), ["text"])


def dpo():
    from trl import DPOConfig, DPOTrainer

    train(DPOTrainer, DPOConfig(**SETTINGS), ["prompt", "chosen", "rejected"])


def grpo():
    from trl import GRPOConfig, GRPOTrainer

    def reward(completions, **_):
        return [float(each.count("1")) for each in completions]

    config = GRPOConfig(**SETTINGS, num_generations=4, max_completion_length=4)
    train(GRPOTrainer, config, ["prompt"], reward_funcs=reward)


def lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = get_peft_model(model, lora).train()

        def training_step(self, tokens):
            return self.model(tokens, labels=tokens).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(each for each in self.parameters() if each.requires_grad)

    options = {"precision": "bf16-mixed", "accumulate_grad_batches": 2, "gradient_clip_val": 1.0}
    trainer = lightning.Trainer(max_steps=25, accelerator="cpu", logger=False, **options)
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.randint(4, 2000, (256, 8)), 4))


globals()[sys.argv[1]]()
