"""Serves a tiny model of every causal architecture in transformers, and compares with `generate`.

Name model types as arguments to try only those.
"""

import logging
import multiprocessing
import resource
import sys
import tempfile
import warnings
from collections import defaultdict, deque
from pathlib import Path

import tests.conftest  # noqa: F401 (turns telemetry off, and keeps to one thread)

# isort: split
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from rollserve.config.settings import Settings
from rollserve.engine.types import Request
from rollserve.errors import StartupError, describe
from rollserve.resources import granted_cores
from tests.support import tiny
from tests.support.proving import start_model
from tests.support.stepping import random_prompts
from tests.sweep.shrink import WINDOW, candidates

PROMPTS = random_prompts([WINDOW + 31, 7], tiny.VOCAB_SIZE)
NEW_TOKENS = (6, 12)
MAX_PARAMETERS = 50_000_000
SECONDS = 180
NOT_RUN = "transformers did not run the tiny model"


def build(make_config, folder):
    config = make_config()
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if size > MAX_PARAMETERS:
        raise MemoryError(f"{size} parameters")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    # The widest weights at which the model does not blow rounding errors up into other replies.
    spread = next((s for s in (0.2, 0.05) if is_steady(tiny.randomise(model, s))), 0.02)
    tiny.randomise(model, spread).save_pretrained(folder)
    tiny.byte_level_tokenizer().save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


@torch.no_grad()
def is_steady(model):
    """Whether a nudge to every weight, the size of fp32's rounding, leaves the logits alone."""
    before = model(input_ids=torch.tensor(PROMPTS[:1]), use_cache=False).logits
    for parameter in model.parameters():
        parameter *= 1 + 1e-7 * torch.randn_like(parameter)
    after = model(input_ids=torch.tensor(PROMPTS[:1]), use_cache=False).logits
    return (after - before).abs().max() < 2e-4


def generate(model):
    """For each prompt, the log-probabilities at each step."""
    replies = []
    for prompt, count in zip(PROMPTS, NEW_TOKENS, strict=True):
        ids = torch.tensor([prompt])
        output = model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            num_beams=1,
            max_new_tokens=count,
            eos_token_id=-1,
            output_logits=True,
            return_dict_in_generate=True,
        )
        replies.append(torch.cat(output.logits).log_softmax(-1))
        assert replies[-1].max(1).values.isfinite().all()
    return replies


@torch.no_grad()
def plain_passes(model):
    replies = []
    for prompt, count in zip(PROMPTS, NEW_TOKENS, strict=True):
        rows = []
        for _ in range(count):
            ids = torch.tensor([[*prompt, *(int(row.argmax()) for row in rows)]])
            rows.append(model(input_ids=ids, use_cache=False).logits[0, -1].log_softmax(-1))
        replies.append(torch.stack(rows))
    return replies


def agrees(events, expected):
    for event, row in zip(events, expected, strict=True):
        if abs(event.logprob - row.max()) > 2e-3 or row.max() - row[event.token_id] > 2e-3:
            return False
        if event.token_id != row.argmax():  # a tie, after which the replies rightly part
            break
    return True


def outcome(model_type, folder):
    failure = None
    for make_config in candidates(model_type):
        try:
            model = build(make_config, folder)
            expected = generate(model)
            break
        except Exception as error:
            failure = failure or describe(error)
    else:
        return NOT_RUN, failure
    try:
        settings = Settings(
            max_rolling_batch_prefill_tokens=48,
            max_rolling_batch_size=2,
            kv_cache_memory_bytes=2 << 30,  # well within this process's RLIMIT_DATA
        )
        started = start_model(folder, settings)
    except StartupError as error:
        return "refused", str(error).splitlines()[-1].strip()

    def submit(index):
        return started.engine.submit(Request(PROMPTS[index], NEW_TOKENS[index], logprobs=True))

    replies = [list(submit(0)), list(submit(1)), *map(list, [submit(0), submit(1)])]
    # Where `generate` differs from the model's own uncached passes, those define the model.
    as_generate = all(map(agrees, replies, expected * 2))
    if not (as_generate or all(map(agrees, replies, plain_passes(model) * 2))):
        return "WRONG", started.report.rungs[-1].name
    winner, *losers = reversed(started.report.rungs)
    why = losers[0].reason if winner.batching != "paged" and losers else ""
    if winner.kernels == "torch":
        why = next(f"no kernels: {each.reason}" for each in losers if each.step == "kernels")
    return f"{winner.backend}, {winner.batching}" + (
        "" if as_generate else ", unlike generate"
    ), why


def child(model_type, pipe):
    resource.setrlimit(resource.RLIMIT_DATA, (8 << 30, 8 << 30))
    with tempfile.TemporaryDirectory() as folder:
        try:
            pipe.send(outcome(model_type, Path(folder)))
        except Exception as error:
            built = Path(folder, "config.json").exists()
            pipe.send(("WRONG" if built else NOT_RUN, describe(error)))


def start(model_type):
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=child, args=(model_type, theirs))
    process.start()
    theirs.close()
    return model_type, process, ours


def collect(model_type, process, pipe):
    try:
        return model_type, *(pipe.recv() if pipe.poll(SECONDS) else ("WRONG", "it hung"))
    except EOFError:
        return model_type, "WRONG", "it crashed"
    finally:
        process.join(5)
        process.kill()


def outcomes(model_types):
    """Each in a process of its own, one for each core."""
    running = deque()
    for model_type in model_types:
        running.append(start(model_type))
        if len(running) == granted_cores():
            yield collect(*running.popleft())
    yield from (collect(*started) for started in running)


def main():
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    transformers.utils.logging.disable_progress_bar()
    by_outcome = defaultdict(list)
    for model_type, result, why in outcomes(
        sys.argv[1:] or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    ):
        by_outcome[result].append(model_type)
        print(f"{model_type:28} {result:26} {' '.join(why.split())[:150]}", flush=True)

    print(f"\ntransformers {transformers.__version__}\n")
    print("| Outcome | Count | Model types |\n|---|--:|---|")
    for result, names in sorted(by_outcome.items()):
        print(f"| {result} | {len(names)} | {', '.join(names)} |")
    runnable = sum(len(names) for result, names in by_outcome.items() if result != NOT_RUN)
    served = runnable - len(by_outcome["refused"]) - len(by_outcome["WRONG"])
    print(f"\nServed {served} of {runnable}.")
    return bool(by_outcome["WRONG"]) or served < 0.9 * runnable


if __name__ == "__main__":
    sys.exit(main())
