"""Tiny seeded BERT models, for the tasks that do not generate."""

import transformers

from tests.support import tiny

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


def tiny_encoder(folder, head, names=("B-SEA", "entailment")):
    tokenizer = transformers.AutoTokenizer.from_pretrained(EMBEDDER)
    sizes = {
        "hidden_size": 16,
        "num_attention_heads": 2,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
    }
    labels = {"id2label": dict(enumerate(names)), "label2id": {n: i for i, n in enumerate(names)}}
    model = getattr(transformers, f"Bert{head}")(transformers.BertConfig(**sizes, **labels))
    tiny.randomise(model).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
