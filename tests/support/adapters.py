"""Seeded LoRA adapters, made by PEFT, and with PEFT as their oracle."""

import warnings

import peft
import torch

from tests.support.tiny import Oracle


def save_adapter(base, folder, seed=0, **options):
    """Returns the oracle of the adapted model."""
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | options)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of GPT-2's transposed matrices, which it then handles
        model = peft.get_peft_model(Oracle(base).model, config)
        generator = torch.Generator().manual_seed(seed)
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                parameter.data = 0.2 * torch.randn(parameter.shape, generator=generator)
        model.save_pretrained(folder, save_embedding_layers=False)
        oracle = Oracle(base)
        oracle.model = peft.PeftModel.from_pretrained(oracle.model, folder)
    return oracle
