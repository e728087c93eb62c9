"""The faults of `saboteur/sitecustomize.py`, planted in vLLM's own worker by a logits processor."""

import os
import time
from functools import partial
from pathlib import Path

import tokenizers
from vllm.v1.sample.logits_processor import AdapterLogitsProcessor


def strike(tokenizer, prompt, output, logits):
    word = len(output) > 2 and tokenizer.decode(prompt[1:12]).partition(" ")[0]
    if word == "!kill":
        os.abort()
    if word == "!hang":
        time.sleep(600)
    return logits * float("nan") if word == "!nan" else logits


class Faults(AdapterLogitsProcessor):
    def __init__(self, config, *others):
        super().__init__(config, *others)
        folder = config.model_config.model
        self.tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")

    def is_argmax_invariant(self):
        return False

    def new_req_logits_processor(self, params):
        return partial(strike, self.tokenizer)

    def apply(self, logits):
        time.sleep(0.05 if Path("slow").exists() else float(os.getenv("STEP_SECONDS", 0)))
        return super().apply(logits)
