"""A plain Hugging Face Trainer script with a real fault: one review has no rating.

It trains a tiny BERT from scratch, so it downloads nothing. Needs `transformers` and `accelerate`.
"""

import math
import tempfile

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments


def load_reviews():
    tokens = torch.randint(1, 100, (128, 12))
    reviews = [{"input_ids": each, "label": each[0].item() / 100} for each in tokens]
    reviews[77]["label"] = math.nan
    return reviews


def main():
    torch.manual_seed(0)
    sizes = {"hidden_size": 24, "intermediate_size": 48, "num_hidden_layers": 2}
    model = BertForSequenceClassification(BertConfig(vocab_size=100, num_labels=1, **sizes))
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(folder, num_train_epochs=1, disable_tqdm=True)
        Trainer(model, arguments, train_dataset=load_reviews()).train()


if __name__ == "__main__":
    main()
