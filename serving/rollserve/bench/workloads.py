"""The workloads, and English prose to fill them."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Literal, NamedTuple

# Words so common that tokenizers have one token for each, so lengths need no tokenizer.
_PEOPLE = "teacher doctor farmer student child writer driver captain friend mother king artist"
_VERBS = "found made took saw left kept bought sold opened moved carried wanted"
_ADJECTIVES = "old new small large quiet bright heavy simple strange green cold famous"
_THINGS = "book table letter door boat picture machine box map window key chair"
_PLACES = "river city house school market garden station church forest bridge road sea"
# The words to choose from, for each position in a sentence.
_SENTENCE = (
    "The", _ADJECTIVES, _PEOPLE, _VERBS, "the", _ADJECTIVES, _THINGS, "near by behind beside",
    "the", _PLACES, ",", "and but so because while", "the", _PEOPLE, _VERBS, "the", _THINGS, ".",
)  # fmt: skip
WORDS = " ".join(_SENTENCE).split()


class BenchRequest(NamedTuple):
    prompt: str
    max_tokens: int


@dataclass(frozen=True)
class Workload:
    """A number of requests, their lengths, and how many clients send them concurrently."""

    name: str
    clients: int
    requests: int
    prompt_tokens: tuple[int, int]  # uniform, both ends included
    output_tokens: tuple[int, int]
    shared_tokens: int = 0  # a prefix before every prompt, which the server has not seen
    counts: Literal["output", "prompt"] = "output"
    temperature: float = 0
    top_p: float = 1

    def lengths(self) -> list[tuple[int, int]]:
        """Returns each request's own prompt tokens and its output tokens, which never vary."""
        rng = random.Random(self.name)
        return [
            (rng.randint(*self.prompt_tokens), rng.randint(*self.output_tokens))
            for _ in range(self.requests)
        ]

    def make_requests(self) -> list[BenchRequest]:
        """Returns requests of new random words, so that no run hits an earlier one's prefixes."""
        words = random.Random()
        shared = _prose(words, self.shared_tokens)
        return [
            BenchRequest((shared + _prose(words, prompt)).lstrip(), output)
            for prompt, output in self.lengths()
        ]


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("single", 1, 3, (32, 32), (128, 128)),
        Workload("crowd", 16, 32, (32, 128), (32, 96)),
        Workload("prefill", 1, 2, (1024, 1024), (1, 1), counts="prompt"),
        Workload("prefix", 8, 16, (16, 48), (32, 32), shared_tokens=512),
        Workload("chat", 4, 8, (64, 768), (64, 128), temperature=0.7, top_p=0.9),
    )
}


def _prose(rng: random.Random, num_tokens: int) -> str:
    def tokens() -> Iterator[str]:
        while True:
            for choices in _SENTENCE:
                word = rng.choice(choices.split())
                yield f" {word}" if word.isalpha() else word

    return "".join(islice(tokens(), num_tokens))
