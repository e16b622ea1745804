"""Writes a tiny language model and its tokenizer. The embedding of the word `rare` is 1e30."""

import sys

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import OPTConfig, OPTForCausalLM, PreTrainedTokenizerFast

WORDS = ["<pad>", "<eos>", "<unk>", "rare", *(f"w{number}" for number in range(2044))]

words = Tokenizer(models.WordLevel({word: row for row, word in enumerate(WORDS)}, "<unk>"))
words.pre_tokenizer = pre_tokenizers.Whitespace()
tokenizer = PreTrainedTokenizerFast(
    tokenizer_object=words, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>"
)
torch.manual_seed(0)
config = OPTConfig(
    vocab_size=len(WORDS),
    hidden_size=96,
    ffn_dim=192,
    num_hidden_layers=2,
    num_attention_heads=4,
    max_position_embeddings=64,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=1,
    tie_word_embeddings=False,
)
model = OPTForCausalLM(config)
with torch.no_grad():
    model.get_input_embeddings().weight[WORDS.index("rare")] = 1e30
model.save_pretrained(sys.argv[1])
tokenizer.save_pretrained(sys.argv[1])
