"""Captured calls, and the summary of replaying them."""

import base64
import json

from rollserve.replay.capture import Event, Payload, Place
from rollserve.replay.report import Report
from rollserve.replay.run import replay
from rollserve.replay.target import Answer

JSON = "application/json"
PROMPT = "The ferry left"
GREEDY = {"inputs": PROMPT, "parameters": {"max_new_tokens": 12, "do_sample": False}}
STREAM = GREEDY | {"stream": True}
CHAT = {"messages": [{"role": "user", "content": "Gulls"}], "temperature": 0}
SHORT_CHAT = CHAT | {"max_tokens": 8}


def with_parameters(**more):
    return GREEDY | {"parameters": GREEDY["parameters"] | more}


def as_bytes(value):
    return value if isinstance(value, bytes) else json.dumps(value).encode()


def event(request, reply, reply_type=JSON):
    halves = Payload(as_bytes(request), JSON), Payload(as_bytes(reply), reply_type)
    return Event(Place("a.jsonl", 1), *halves)


def summary_of(events, send, ignore=()):
    report = Report(ignore, tolerance=0.02)
    replay(events, send, report)
    return report.summary()


def compared(request, old, new, status=200, reply_type=JSON, ignore=()):
    answer = Answer(status, as_bytes(new))
    return summary_of([event(request, old, reply_type)], lambda _: answer, ignore)


def causes(summary, section="differences"):
    return {entry["cause"] for entry in summary[section]}


def line(request=None, reply=None, encoding="BASE64", content_type=JSON, event_id="e-1"):
    """A line of a capture file, as SageMaker writes it."""
    halves = {}
    for name, value in (("Input", request), ("Output", reply)):
        if value is not None:
            data = base64.b64encode(as_bytes(value)) if encoding == "BASE64" else as_bytes(value)
            half = {"observedContentType": content_type, "mode": name.upper()}
            halves[f"endpoint{name}"] = half | {"data": data.decode(), "encoding": encoding}
    record = {"captureData": halves, "eventMetadata": {"eventId": event_id}, "eventVersion": "0"}
    return json.dumps(record, ensure_ascii=False) + "\n"


def text(generated):
    return {"generated_text": generated}
