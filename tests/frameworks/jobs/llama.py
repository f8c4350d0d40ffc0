"""A tiny Llama with random weights."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

VOCABULARY = 128


def make_model(seed):
    torch.manual_seed(seed)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        eos_token_id=None,
        # With the default, the layers would hardly change which token comes next.
        initializer_range=0.5,
    )
    return LlamaForCausalLM(config)
