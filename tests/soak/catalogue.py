"""The requests of a soak."""

import json
from typing import NamedTuple

from tests.support.tiny import TEXT

# Each with the status and the words of its refusal.
BAD = [
    ("/invocations", b'{"inputs": ', 424, "not JSON"),
    ("/invocations", b"\xff\xfe\xfd", 424, "not UTF-8"),
    ("/invocations", b"[" * 5000, 424, "nested too deeply"),
    ("/invocations", b'{"inputs": "' + b"long " * 20_000 + b'"}', 424, "too many tokens"),
    ("/invocations", b'{"inputs": "A", "adapters": "nobody"}', 424, "no adapter"),
    ("/invocations", b" " * 300_000, 413, "max_request_size"),
    ("/generate", b'{"inputs": "A", "parameters": {"top_p": 7}}', 422, "top_p"),
    ("/v1/completions", b'{"prompt": "A", "n": 9999}', 400, "at most 256"),
    ("/v1/completions", b'{"prompt": "A", "guided_regex": "(("}', 400, "cannot be used"),
    ("/v1/nothing", b"{}", 404, "There is no POST"),
]
# For the saboteur, each with the words of its error.
FAULTS = {"!raise": "RuntimeError: planted", "!nan": "nan among", "!oom": "MemoryError: planted"}


class Sound(NamedTuple):
    route: str
    body: bytes


def sound_request(rng):
    """Greedy or seeded, so it has one right reply. Many prompts begin alike."""
    start = rng.choice((0, 0, 40, rng.randrange(200)))
    prompt, count = TEXT[start : start + rng.randint(1, 180)], rng.randint(1, 48)
    seeded = {"temperature": 0.9, "top_p": 0.9, "seed": rng.randrange(99)}
    shared = rng.choice(({"temperature": 0}, {"temperature": 0}, seeded)) | rng.choice(
        (
            {},
            {},
            {"stop": ["e ", "th"]},
            {"repetition_penalty": 1.3},
            {"guided_regex": r"[a-z ]+\."},
        )
    )
    stream = {"stream": rng.random() < 0.6}
    lmi = {"inputs": prompt, "parameters": shared | {"max_new_tokens": count}} | stream
    openai = shared | stream | {"max_tokens": count}
    route, body = rng.choice(
        (
            ("/invocations", lmi),
            ("/invocations", lmi | {"adapters": "tuned"}),
            ("/invocations", lmi | {"inputs": [prompt, "The gulls"]}),
            ("/", lmi),
            ("/v1/completions", openai | {"prompt": prompt, "n": 2, "logprobs": 1}),
            ("/v1/chat/completions", openai | {"messages": [{"role": "user", "content": prompt}]}),
        )
    )
    return Sound(route, json.dumps(body).encode())


def sabotage(word, stream):
    parameters = {"max_new_tokens": 9, "ignore_eos_token": True}
    return json.dumps(
        {"inputs": f"{word} now", "parameters": parameters, "stream": stream}
    ).encode()
