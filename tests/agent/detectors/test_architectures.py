"""Real architectures raise no false alarm under deep audits, with every check on."""

import os

import pytest
import torch

pytestmark = pytest.mark.slow

# A stuck parameter shows after 8 updates, and a spike after 24.
STEPS = int(os.environ.get("ARCHITECTURE_STEPS", "3"))
SMALL = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
TEXT = SMALL | {"vocab_size": 99, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = TEXT | {"num_key_value_heads": 2}
PAIR = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "vocab_size": 99,
    "pad_token_id": 0,
}
PAIR |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4, "decoder_start_token_id": 1}
IMAGE = SMALL | {"image_size": 32, "patch_size": 8}
SPEECH = TEXT | {"conv_dim": (8, 8), "conv_stride": (4, 4), "conv_kernel": (8, 8)}
SPEECH |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
EXPERTS = {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16, "num_experts": 8}


def text():
    tokens = torch.randint(3, 99, (2, 12))
    return {
        "input_ids": tokens,
        "labels": tokens,
        "attention_mask": (torch.arange(12) < torch.tensor([[12], [9]])).long(),
    }


def images():
    return {"pixel_values": torch.randn(2, 3, 32, 32), "labels": torch.randint(2, (2,))}


def speech():
    return {"input_values": torch.randn(2, 800), "labels": torch.randint(3, 99, (2, 4))}


def spectra():
    return {"input_features": torch.randn(2, 80, 40), "labels": torch.randint(3, 99, (2, 4))}


def captions():
    inputs = text() | images() | {"return_loss": True}
    return {name: value for name, value in inputs.items() if name != "labels"}


ARCHITECTURES = {
    "GPT2LMHeadModel": ({"n_embd": 32, "n_layer": 2, "n_head": 4, "vocab_size": 99}, text),
    "LlamaForCausalLM": (DECODER, text),
    "Gemma2ForCausalLM": (DECODER | {"head_dim": 8}, text),
    "GPTNeoXForCausalLM": (TEXT, text),
    "OPTForCausalLM": (TEXT | {"ffn_dim": 64}, text),
    "BloomForCausalLM": ({"hidden_size": 32, "n_layer": 2, "n_head": 4, "vocab_size": 99}, text),
    "MambaForCausalLM": (TEXT, text),
    "BertForMaskedLM": (TEXT, text),
    "DebertaV2ForMaskedLM": (TEXT | {"relative_attention": True}, text),
    "T5ForConditionalGeneration": (
        {"d_model": 32, "d_ff": 64, "num_layers": 1, "vocab_size": 99, "decoder_start_token_id": 0},
        text,
    ),
    "BartForConditionalGeneration": (PAIR, text),
    "MixtralForCausalLM": (DECODER, text),
    "Qwen2MoeForCausalLM": (DECODER | EXPERTS, text),
    "OlmoeForCausalLM": (DECODER | {"num_experts": 8, "num_experts_per_tok": 2}, text),
    "ViTForImageClassification": (IMAGE, images),
    "Dinov2ForImageClassification": (IMAGE, images),
    "SwinForImageClassification": (
        {"image_size": 32, "embed_dim": 8, "depths": [2, 2], "num_heads": [2, 2], "window_size": 2},
        images,
    ),
    "ResNetForImageClassification": (
        {"hidden_sizes": [8, 16], "depths": [1, 1], "embedding_size": 8},
        images,
    ),
    "ConvNextForImageClassification": (
        {"hidden_sizes": [8, 8, 8, 8], "depths": [1, 1, 1, 1]},
        images,
    ),
    "MobileNetV2ForImageClassification": ({"depth_multiplier": 0.25}, images),
    "CLIPModel": ({"text_config": TEXT, "vision_config": IMAGE}, captions),
    "Wav2Vec2ForCTC": (SPEECH, speech),
    "HubertForCTC": (SPEECH, speech),
    "WhisperForConditionalGeneration": (PAIR | {"max_source_positions": 20}, spectra),
}


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_no_false_alarm_and_the_same_weights(solo, name, checkpointing):
    transformers = pytest.importorskip("transformers")
    kind, (settings, make_batch) = getattr(transformers, name), ARCHITECTURES[name]
    if checkpointing and not kind.supports_gradient_checkpointing:
        pytest.skip("it has no checkpointing")

    def run(attach):
        transformers.set_seed(0)
        net = kind(kind.config_class(**settings)).train()
        if checkpointing:
            net.gradient_checkpointing_enable({"use_reentrant": False})
        model = attach(torch.nn.parallel.DistributedDataParallel(net, find_unused_parameters=True))
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(STEPS):
            optimizer.zero_grad()
            model(**make_batch()).loss.backward()
            optimizer.step()
        return net.state_dict()

    plain = run(lambda model: model)
    torch.testing.assert_close(
        run(lambda model: solo.attach(model, deep_every=1, check=True)), plain, rtol=0, atol=0
    )
    assert solo.findings() == []
