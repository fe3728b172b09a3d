"""Tiny language models with random weights, saved by transformers as their makers would be."""

import json

from support.decoders import END, TEMPLATE, VOCABULARY, byte_tokenizer
from support.needs import package

WINDOW = 24
FAMILIES = {
    "Llama": {"tie_word_embeddings": True},
    "Qwen2": {},
    "Qwen3": {"head_dim": 32},
    "Mistral": {"sliding_window": WINDOW},
    "Phi3": {"sliding_window": WINDOW, "original_max_position_embeddings": 256},
    "Gemma2": {"sliding_window": WINDOW, "head_dim": 16, "query_pre_attn_scalar": 20},
}
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}


def write_checkpoint(folder, family):
    """Returns the module. Its weights are saved in bfloat16, and it computes in float32."""
    torch, transformers = package("torch"), package("transformers")
    tokens = {"eos_token_id": END, "bos_token_id": None, "pad_token_id": None}
    config = getattr(transformers, f"{family}Config")(**_SIZES, **tokens, **FAMILIES[family])
    module = transformers.AutoModelForCausalLM.from_config(config)
    random = torch.Generator().manual_seed(0)
    for name, weights in module.named_parameters():
        middle = float("norm" in name and family != "Gemma2")
        weights.data.normal_(middle, 0.15, generator=random)
    module.to(torch.bfloat16).save_pretrained(folder)
    (folder / "tokenizer.json").write_text(byte_tokenizer())
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|end|>"}
    (folder / "tokenizer_config.json").write_text(
        json.dumps(settings | {"chat_template": TEMPLATE})
    )
    loader = transformers.AutoModelForCausalLM
    return loader.from_pretrained(folder, dtype="float32", attn_implementation="eager")


def shortfalls(module, prompt, answer):
    """How far each token of an answer is below the module's best, for logits of spread 1."""
    torch = package("torch")
    with torch.no_grad():
        logits = module(torch.tensor([prompt + answer[:-1]])).logits[0, len(prompt) - 1 :].numpy()
    return (logits.max(1) - logits[range(len(answer)), answer]) / logits.std()
