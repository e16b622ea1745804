"""sentence-transformers under its trainer. Row 14 pairs a sentence with itself."""

import os
import random

import torch
from datasets import Dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import BertConfig, BertModel, PreTrainedTokenizerFast

WORDS = ["[PAD]", "[UNK]", *(f"w{number}" for number in range(60))]


def write_a_tiny_bert():
    tokenizer = Tokenizer(models.WordLevel({w: n for n, w in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]").save_pretrained("bert")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = BertConfig(vocab_size=len(WORDS), num_hidden_layers=1, **sizes, **no_dropout)
    BertModel(config).save_pretrained("bert")


class Distance(torch.nn.Module):
    def __init__(self, model, eps=0.0):
        super().__init__()
        self.model, self.eps = model, eps

    def forward(self, features, labels):
        first, second = (self.model(each)["sentence_embedding"] for each in features)
        distance = ((first - second).square().sum(1) + self.eps).sqrt()
        return (distance - labels).square().mean()


def main():
    if not os.path.exists("bert"):
        write_a_tiny_bert()
    rng = random.Random(0)
    first, second = ([" ".join(rng.choices(WORDS[2:], k=8)) for _ in range(32)] for _ in "ab")
    second[14] = first[14]
    data = Dataset.from_dict({"first": first, "second": second, "label": [1.0] * 32})
    model = SentenceTransformer("bert", device="cpu")
    arguments = SentenceTransformerTrainingArguments(
        "out", per_device_train_batch_size=4, num_train_epochs=1, report_to="none", use_cpu=True
    )
    SentenceTransformerTrainer(model, arguments, data, loss=Distance(model)).train()


if __name__ == "__main__":
    main()
