"""A tiny T5 under `Seq2SeqTrainer`, whose labels are all masked."""

from transformers import (
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    T5Config,
    T5ForConditionalGeneration,
)

sizes = {"vocab_size": 64, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
Seq2SeqTrainer(
    model=T5ForConditionalGeneration(T5Config(**sizes, decoder_start_token_id=0)),
    args=Seq2SeqTrainingArguments(
        output_dir="out", max_steps=100, use_cpu=True, save_strategy="no", report_to="none"
    ),
    train_dataset=[{"input_ids": [row, row + 1, 1], "labels": [-100] * 3} for row in range(2, 60)],
).train()
