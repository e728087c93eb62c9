"""Tiny seeded models and tokenizers, with plain transformers as their oracle."""

import json
from copy import deepcopy
from functools import cache

import pytest
import torch
import transformers
from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from tests.support.variants import VARIANTS

TEXT = """The ferry left the harbour at seven, and the gulls followed it as far as the lighthouse.
Nobody on board spoke of the storm.  A child counted the buoys: 1, 2, 3, and then lost interest.
Le café était fermé. 渡し船は七時に港を出た。 Паром ушёл в семь. 🙂"""

CHAT_TEMPLATE = """{{ bos_token }}
{%- for tool in tools or [] %}{{ tool.function.name ~ tool.function.description }}{% endfor %}
{%- for message in messages %}
  {%- if message.role == "system" and not loop.first %}
    {{- raise_exception("A system message must come first") }}
  {%- endif %}
  {{- "[" + message.role + "] " + message.content }}
  {%- for call in message.tool_calls %}
    {{- "<tool_call>" + call.function | tojson + "</tool_call>" }}
  {%- endfor %}
{%- endfor %}
{%- if add_generation_prompt %}[assistant]{{ opening }}{% endif %}"""

BOS, EOS = 0, 1
VOCAB_SIZE = 389  # a prime, so that no kernel's tile divides it


def _wrap(backend):
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>"
    )


@cache
def byte_level_tokenizer():
    """In the style of GPT-2: a token may end in the middle of a character."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([TEXT], trainer)
    return _wrap(backend)


@cache
def sentencepiece_tokenizer():
    """In the style of Llama 2: a leading space is dropped, and rare characters become bytes."""
    letters = [*"▁abcdefghijklmnopqrstuvwxyz"]
    merges = [("▁", letter) for letter in letters] + [("h", "e"), ("▁t", "he")]
    pieces = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *letters]
    vocab = {piece: index for index, piece in enumerate(pieces + [a + b for a, b in merges])}
    backend = Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    return _wrap(backend)


def randomise(model, spread=0.2):
    """Wide weights, and norms and biases that are not 1 and 0, so that any slip shows."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            is_scale = parameter.ndim == 1 and name.endswith("weight")
            parameter.copy_(1 + 0.3 * noise if is_scale else spread * noise)
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.normal_(std=spread, generator=generator)
            elif name.endswith("layer_scalar"):
                buffer.uniform_(0.5, 1, generator=generator)
    return model.eval()


def save(variant, folder, dtype=torch.float32, **overrides):
    """`variant` is the name of one, or a model type and its config."""
    model_type, values = VARIANTS[variant] if isinstance(variant, str) else variant
    if model_type not in transformers.CONFIG_MAPPING and transformers.__version__.startswith("4."):
        pytest.skip(f"{model_type} came with transformers 5")
    ids = {"vocab_size": VOCAB_SIZE, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": EOS}
    config = transformers.AutoConfig.for_model(model_type, **deepcopy(ids | values | overrides))
    auto = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
    model = randomise(getattr(transformers, auto).from_config(config))
    model.to(dtype).save_pretrained(folder)
    byte_level_tokenizer().save_pretrained(folder)
    return folder


def edit_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


class Oracle:
    def __init__(self, model):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        config = transformers.AutoConfig.from_pretrained(model)
        auto = transformers.AutoModelForCausalLM
        if config.is_encoder_decoder:
            auto = transformers.AutoModelForSeq2SeqLM
        attention = "sdpa" if config.model_type == "falcon" else "eager"  # as 4.57 requires
        self.model = auto.from_pretrained(model, dtype=torch.float32, attn_implementation=attention)

    @torch.no_grad()
    def logits(self, token_ids):
        return self.model(torch.tensor([token_ids]), use_cache=False).logits[0].numpy()

    def logprobs(self, token_ids):
        return torch.tensor(self.logits(token_ids)).log_softmax(1)

    def chat_prompt(self, messages, **options):
        return self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True, **options
        )["input_ids"]

    @torch.no_grad()
    def decoder_logits(self, source, reply):
        target = torch.tensor([[self.model.config.decoder_start_token_id, *reply]])
        output = self.model(torch.tensor([source]), decoder_input_ids=target, use_cache=False)
        return output.logits[0].numpy()

    def tokens(self, prompt, max_new_tokens, **options):
        ids = torch.tensor([self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt])
        output = self.model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            max_new_tokens=max_new_tokens,
            **options,
        )
        return output[0, 1 if self.model.config.is_encoder_decoder else ids.shape[1] :].tolist()

    def text(self, prompt, max_new_tokens, **options):
        token_ids = self.tokens(prompt, max_new_tokens, **options)
        eos = self.model.generation_config.eos_token_id
        if token_ids[-1] in (eos if isinstance(eos, list) else [eos]):
            del token_ids[-1]  # which the tokenizer need not know to be special
        return self.tokenizer.decode(
            token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
