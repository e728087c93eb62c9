"""Real weights from the Hub, over boto3, against transformers in fp32."""

import datetime
import json
from typing import Annotated, Literal

import jsonschema
import numpy as np
import openai
import pydantic
import pytest
import transformers

from rollserve.artifacts.fetch import fetch_model
from rollserve.bench.workloads import WORKLOADS
from rollserve.config.settings import Settings
from tests.support.crowd import rungs
from tests.support.server import Server, at_once, model_folder
from tests.support.stepping import assert_matches_oracle, greedy, make_ops, native_runner
from tests.support.tiny import TEXT, Oracle

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPTS = [
    "A",
    "The capital of France is",
    "def fibonacci(n):\n    ",
    "1, 1, 2, 3, 5, 8,",
    "日本の首都は",
    "My favourite emoji are 🙂🎉",
    "<|im_start|>user\nSay hello.<|im_end|>\n<|im_start|>assistant\n",
    TEXT * 5,
]


@pytest.mark.parametrize("model_id", [SMOLLM, "distilbert/distilgpt2", "google/flan-t5-small"])
def test_greedy_replies_equal_those_of_generate(model_id, tmp_path):
    folder = model_folder(tmp_path, f"option.model_id={model_id}\noption.dtype=fp32")
    with Server(folder, env={"OMP_NUM_THREADS": "2"}) as server:
        runtime = server.runtime

        def invoke(prompt):
            body = {"inputs": prompt, "parameters": {"max_new_tokens": 24}}
            call = {"EndpointName": "local", "ContentType": "application/json"}
            whole = runtime.invoke_endpoint(**call, Body=json.dumps(body))
            stream = runtime.invoke_endpoint_with_response_stream(
                **call, Body=json.dumps(body | {"stream": True})
            )
            lines = b"".join(event["PayloadPart"]["Bytes"] for event in stream["Body"]).splitlines()
            streamed = "".join(json.loads(line)["token"]["text"] for line in lines)
            return json.load(whole["Body"])["generated_text"], streamed

        replies = at_once(invoke, PROMPTS, stagger=0.05)
    oracle = Oracle(model_id)
    assert replies == [(oracle.text(prompt, 24),) * 2 for prompt in PROMPTS]


@pytest.mark.parametrize("model_id", ["EleutherAI/pythia-160m", "openai-community/gpt2", GRANITE])
def test_native_logits_match_those_of_transformers(model_id, tmp_path):
    oracle = Oracle(model_id)
    prompts = [oracle.tokenizer.encode(prompt) for prompt in PROMPTS[1:4]]
    runner = native_runner(fetch_model(Settings(model_id=model_id), tmp_path), make_ops())
    assert_matches_oracle(runner, oracle, prompts, 12)
    together = greedy(runner, prompts, 12, every=1, budget=7).logits
    for prompt, logits in zip(prompts, together, strict=True):
        np.testing.assert_array_equal(logits, greedy(runner, [prompt], 12).logits[0])


@pytest.mark.parametrize("workload", WORKLOADS.values(), ids=WORKLOADS)
def test_the_workloads_have_the_lengths_that_they_state(workload):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    low, high = workload.prompt_tokens
    for job in workload.make_requests():
        assert low <= len(tokenizer.encode(job.prompt)) - workload.shared_tokens <= high


class Port(pydantic.BaseModel):
    name: Annotated[str, pydantic.Field(max_length=24)]
    berths: Annotated[int, pydantic.Field(ge=1, le=400)]


class Voyage(pydantic.BaseModel):
    vessel: Literal["ferry", "trawler", "sloop"]
    code: Annotated[str, pydantic.Field(pattern="^[A-Z]{2}-[0-9]{3}$")]
    sails: datetime.date
    calls_at: Annotated[list[Port], pydantic.Field(min_length=1, max_length=2)]
    delayed: bool | None


def test_fifty_sampled_replies_all_fit_their_schema():
    schema = Voyage.model_json_schema()
    form = {"type": "json_schema", "json_schema": {"name": "voyage", "schema": schema}}
    with Server(SMOLLM, env={"OMP_NUM_THREADS": "2"}) as server:
        chat = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none").chat.completions

        def ask(seed):
            messages = [{"role": "user", "content": f"Describe voyage number {seed} in JSON."}]
            request = {"model": "any", "messages": messages, "response_format": form, "seed": seed}
            if seed % 2:
                return chat.create(**request).choices[0].message.content
            return "".join(c.choices[0].delta.content for c in chat.create(**request, stream=True))

        replies = at_once(ask, range(50))
    assert len(set(replies)) == 50
    for reply in replies:
        jsonschema.validate(json.loads(reply), schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize(
    ("name", "bits", "share"), [("bitsandbytes8", 8, 0.54), ("sym_int4", 4, 0.38)]
)
def test_low_bit_weights(tmp_path, name, bits, share):
    """The share of bf16's size for int4 is just under what Q4_K_M takes of this model."""
    properties = f"option.model_id={SMOLLM}\noption.quantize={name}"
    with Server(model_folder(tmp_path, properties)) as server:
        info, prompts = server.info, ["The capital of France is", "1, 2, 3, 4, 5,"]
        replies = at_once(lambda p: server.generate(p, max_new_tokens=2)["generated_text"], prompts)
    assert replies == [" Paris.", " 6"]
    assert (rungs(info), info["quantize"]) == (["native tuned passed"], f"int{bits}")
    assert info["memory"]["weights"] < share * 2 * info["parameters"]
    assert f"option.quantize={name} gives rollserve's own int{bits} weights" in server.log
