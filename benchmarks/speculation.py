"""What speculation gains on greedy chats, by prompt lookup and with a draft model."""

import argparse
import time
from contextlib import ExitStack

import httpx

from benchmarks import servers
from benchmarks.publish import publish, table
from benchmarks.servers import Model, Running

NOTICE = (
    "The library on Mill Street will close on Friday at noon so that the roof can be mended. Books "
    "that are due during the closure may be returned to the box beside the town hall, and no fines "
    "will be charged. The reading group will meet in the school instead, and the children's hour "
    "is cancelled until the spring. We expect to open again on the first Monday of March."
)
NUM_ROUNDS = 3
TASKS = {
    "Copying": [f"Repeat this text exactly, word for word:\n\n{NOTICE}"],
    "Chat": [
        "Write a short story about a lighthouse keeper.",
        "Why is the sky blue?",
        "Write a Python function that checks whether a number is prime, and explain it.",
        "Give me some advice for a job interview.",
    ],
}


def ask(server: Running, question: str) -> tuple[str, int, float]:
    """Returns the reply, its number of tokens and the seconds that it took."""
    body = {
        "messages": [{"role": "user", "content": question}],
        "max_tokens": 128,
        "temperature": 0,
    }
    began = time.perf_counter()
    url = f"{server.url}/v1/chat/completions"
    reply = httpx.post(url, json=body, trust_env=False, timeout=600).json()
    text = reply["choices"][0]["message"]["content"]
    return text, reply["usage"]["completion_tokens"], time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    write, model = parser.parse_args().write, Model.fetch(servers.HEADLINE)
    ways: dict[str, dict[str, object]] = {
        "Off": {},
        "Prompt lookup, the default": {"speculative_length": 8},
        "And SmolLM2-135M as the draft model": {
            "speculative_length": 8,
            "speculative_draft_model": servers.SMOLLM,
        },
    }
    rows = []
    with ExitStack() as stack:
        running = [
            stack.enter_context(servers.rollserve(model, enable_prefix_caching=False, **way))
            for way in ways.values()
        ]
        for task, questions in TASKS.items():
            asked = questions * NUM_ROUNDS
            replies = [[ask(server, question) for server in running] for question in asked]
            if any(len({text for text, _, _ in alike}) != 1 for alike in replies):
                raise SystemExit("Drafting changed a reply.")
            speeds = [
                sum(count for _, count, _ in own) / sum(seconds for _, _, seconds in own)
                for own in zip(*replies, strict=True)
            ]
            rows.append([task, *(f"{speed:.1f} ({speed / speeds[0]:.2f}x)" for speed in speeds)])
    publish("speculation", table([f"{model.name}, tokens a second", *ways], rows), write)


if __name__ == "__main__":
    main()
