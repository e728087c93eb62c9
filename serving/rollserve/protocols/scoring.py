"""vLLM's bodies for a classifier: classifying, reranking, and scoring pairs of texts."""

import time
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple
from uuid import uuid4

from pydantic import AliasChoices, BeforeValidator, Field

from rollserve.errors import RequestError
from rollserve.protocols.completions import Prompts
from rollserve.protocols.fields import check_fields
from rollserve.protocols.replies import Ranked, Reranked, Scores, Usage
from rollserve.protocols.schema import Integer, Schema, Text

MAX_ITEMS = 2048

_Texts = Annotated[
    list[Text],
    Field(min_length=1, max_length=MAX_ITEMS, fail_fast=True),
    BeforeValidator(lambda given: [given] if isinstance(given, str) else given, str | list[str]),
]
_FIRSTS = "text_1", "queries", "data_1"


class _Body(Schema):
    use_activation: bool = True
    truncate_prompt_tokens: Annotated[Integer, Field(ge=-1)] | None = None


class ClassifyBody(_Body):
    input: Prompts


class VllmRerankBody(_Body):
    query: Text
    documents: _Texts
    top_n: Annotated[Integer, Field(ge=0)] = 0  # 0 is all


class ScoreBody(_Body):
    text_1: _Texts = Field(validation_alias=AliasChoices(*_FIRSTS))
    text_2: _Texts = Field(validation_alias=AliasChoices("text_2", "documents", "items", "data_2"))


class Scoring(NamedTuple):
    """What a classifier is to score, and how to write the reply."""

    body: _Body
    items: list[Any]  # texts, token ids or pairs
    write: Callable[[list[list[float]], Usage], Scores | Reranked]


def route_for(body: Any) -> str | None:
    """Returns the route whose fields a body on `/invocations` has, if it is one of vLLM's."""
    fields = body.keys() if isinstance(body, dict) else set()
    if "input" in fields:
        return "/classify"
    if {"query", "documents"} <= fields:
        return "/rerank"
    return "/score" if fields & set(_FIRSTS) else None


def parse(route: str, body: Any, model: str, labels: list[str]) -> Scoring:
    if route != "/classify" and len(labels) != 1:
        raise RequestError(
            f"Scoring needs a model with one label, and this has {len(labels)}. Use /classify"
        )
    if route == "/classify":
        scoring = _classifying(ClassifyBody.parse(body), model, labels)
    elif route.endswith("/rerank"):
        scoring = _reranking(VllmRerankBody.parse(body), model)
    else:
        scoring = _scoring(ScoreBody.parse(body), model)
    check_fields("score", body)
    return scoring


def _classifying(body: ClassifyBody, model: str, labels: list[str]) -> Scoring:
    def write(rows: list[list[float]], usage: Usage) -> Scores:
        data = [
            {"label": labels[row.index(max(row))], "probs": row, "num_classes": len(row)}
            for row in rows
        ]
        return _listed("classify", model, data, usage)

    return Scoring(body, body.input, write)


def _reranking(body: VllmRerankBody, model: str) -> Scoring:
    def write(rows: list[list[float]], usage: Usage) -> Reranked:
        order = sorted(range(len(rows)), key=lambda index: -rows[index][0])
        results: list[Ranked] = [
            {"index": i, "document": {"text": body.documents[i]}, "relevance_score": rows[i][0]}
            for i in order[: body.top_n or None]
        ]
        return {"id": f"rerank-{uuid4().hex}", "model": model, "usage": usage, "results": results}

    return Scoring(body, [(body.query, text) for text in body.documents], write)


def _scoring(body: ScoreBody, model: str) -> Scoring:
    firsts, seconds = body.text_1, body.text_2
    if len(firsts) not in (1, len(seconds)):
        raise RequestError(f"There should be one query, or {len(seconds)}; got {len(firsts)}")

    def write(rows: list[list[float]], usage: Usage) -> Scores:
        return _listed(
            "score", model, [{"object": "score", "score": row[0]} for row in rows], usage
        )

    pairs = zip(firsts * (len(seconds) // len(firsts)), seconds, strict=True)
    return Scoring(body, list(pairs), write)


def _listed(kind: str, model: str, data: list[dict[str, Any]], usage: Usage) -> Scores:
    return {
        "id": f"{kind}-{uuid4().hex}",
        "object": "list",
        "created": int(time.time()),
        "model": model,
        "data": [{"index": index, **entry} for index, entry in enumerate(data)],
        "usage": {**usage, "completion_tokens": 0},
    }
