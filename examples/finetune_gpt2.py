"""Fine-tunes distilgpt2 with plain DDP to continue paragraphs of Python's own manual.

Only the words after a prompt count in the loss. One record is too short to have any, so its
mean loss is 0/0. Needs `transformers`; downloads the model on first use.

    gradaudit run --standalone --nproc-per-node 2 examples/finetune_gpt2.py
"""

import time
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"
PROMPT_TOKENS, MAX_TOKENS = 8, 48


def load_records(tokenizer):
    paragraphs = (" ".join(each.split()) for text in topics.values() for each in text.split("\n\n"))
    records = [each for each in paragraphs if len(each) > 200][:32]
    records[21] = "See also:"
    tokenizer.pad_token = tokenizer.eos_token
    encoded = tokenizer(
        records, max_length=MAX_TOKENS, padding="max_length", truncation=True, return_tensors="pt"
    )
    return list(zip(encoded["input_ids"], encoded["attention_mask"], strict=True))


def continuation_loss(logits, tokens, present):
    logits, targets = logits[:, PROMPT_TOKENS - 1 : -1], tokens[:, PROMPT_TOKENS:]
    counted = present[:, PROMPT_TOKENS:]
    token_losses = F.cross_entropy(logits.transpose(1, 2), targets, reduction="none")
    record_losses = (token_losses * counted).sum(1) / counted.sum(1)
    return record_losses.mean()


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    records = load_records(AutoTokenizer.from_pretrained(MODEL))
    loader = DataLoader(records, batch_size=2, sampler=DistributedSampler(records, shuffle=False))
    model = DistributedDataParallel(AutoModelForCausalLM.from_pretrained(MODEL).train())
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    for step, (tokens, present) in enumerate(loader):
        began = time.monotonic()
        logits = model(input_ids=tokens, attention_mask=present, use_cache=False).logits
        loss = continuation_loss(logits, tokens, present)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if dist.get_rank() == 0:
            print(
                f"step {step} loss {loss.item():.3f} in {time.monotonic() - began:.1f} s",
                flush=True,
            )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
