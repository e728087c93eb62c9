"""Compares a captured reply with the server's: first the status, then framing, text and fields."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from rollserve.replay.capture import Event
from rollserve.replay.causes import Finding, excerpt
from rollserve.replay.fields import FieldComparison, filled_fields
from rollserve.replay.profiles import api_of, settings_behind, settings_to_change
from rollserve.replay.replies import Reply, generated_texts, parse_reply
from rollserve.replay.request import Request
from rollserve.replay.target import Answer
from rollserve.replay.texts import TextComparison

# How much of a call was compared.
Depth = Literal["full", "shape", "status", "no_reply", "no_request", "session"]

_BUSY = (None, 429, 503, 504)
_MESSAGE_LENGTH = 300  # enough for the server's cause and remedy


@dataclass(frozen=True)
class Comparison:
    depth: Depth
    findings: list[Finding] = field(default_factory=list)
    filled: set[str] = field(default_factory=set)  # the captured reply's fields that have a value


def compare(event: Event, answer: Answer, tolerance: float) -> Comparison:
    assert event.request
    requests = Request.each_in(event.request)
    content_type = event.reply.content_type if event.reply else ""
    new = parse_reply(
        answer.data, content_type if answer.status == 200 else "", requests[0].streams
    )
    old = event.reply and parse_reply(event.reply.data, content_type, requests[0].streams)
    if not old or old.error or new.error or answer.status != 200:
        return Comparison("status" if old else "no_reply", list(_statuses(old, new, answer.status)))
    old_lines, new_lines = old.data.splitlines(), new.data.splitlines()
    if len(old_lines) == len(new_lines) == len(requests) > 1:  # some may be greedy, and some not
        lines = zip(requests, map(parse_reply, old_lines), map(parse_reply, new_lines), strict=True)
        return _together([_replies([request], a, b, tolerance) for request, a, b in lines])
    return _replies(requests, old, new, tolerance)


def _together(parts: list[Comparison]) -> Comparison:
    return Comparison(
        "full" if all(part.depth == "full" for part in parts) else "shape",
        [finding for part in parts for finding in part.findings],
        {name for part in parts for name in part.filled},
    )


def _statuses(old: Reply | None, new: Reply, status: int | None) -> Iterator[Finding]:
    """A capture has no status, so a failure is told from its body."""
    has_failed = status != 200 or new.error
    message = excerpt(new.error or new.data.decode(errors="replace"), _MESSAGE_LENGTH)
    code = new.error_code or status if status == 200 else status  # a stream fails after its 200
    replayed = f"{code or 'no reply'} {message}" if has_failed else "200"
    captured = "a reply" if old else "no reply was captured"
    if old and old.error:
        captured = f"{old.error_code or 'an error'} {excerpt(old.error)}"
    if status in _BUSY:
        yield Finding("unanswered", "", captured, replayed)
    elif old and old.error:
        if not has_failed or old.error_code not in (None, code):
            yield Finding("status", "", captured, replayed)
    elif has_failed:
        yield Finding("refused", "", captured, replayed)


def _replies(requests: list[Request], old: Reply, new: Reply, tolerance: float) -> Comparison:
    request = requests[0]
    wanted, present = settings_behind(request, old), settings_behind(request, new)
    profile = settings_to_change(wanted, present)
    findings = []

    was_greedy, is_greedy = (
        all(each.is_greedy(api_of(reply, settings)) for each in requests)
        for reply, settings in ((old, wanted), (new, present))
    )
    if was_greedy != is_greedy and wanted and present:
        words = ["greedy" if greedy else "sampled" for greedy in (was_greedy, is_greedy)]
        findings.append(Finding("sampling", "", words[0], words[1], profile))
    is_greedy &= was_greedy

    old_texts, new_texts = generated_texts(old.value), generated_texts(new.value)
    are_paired = bool(old_texts) and len(old_texts) == len(new_texts)
    same_text = is_greedy
    if are_paired:
        # OpenAI's APIs generate the same text under every profile.
        for_text = () if api_of(old, wanted) == "openai" else profile
        texts = TextComparison(request, old.value, new.value, for_text)
        for (name, old_text), (_, new_text) in zip(old_texts, new_texts, strict=True):
            found = list(texts.compare(name, old_text, new_text, is_greedy))
            same_text &= all(finding.cause == "prompt-echo" for finding in found)
            findings += found

    if old.framing != new.framing:
        findings.append(Finding("framing", "", old.framing, new.framing, profile))
    # A stream's records and a whole reply have few fields in common.
    are_alike = old.framing == new.framing or (old.is_stream and new.is_stream)
    if are_alike:
        text_fields = frozenset(name for name, _ in old_texts if are_paired)
        fields = FieldComparison(
            is_greedy, same_text, request.streams, tolerance, profile, text_fields
        )
        findings += fields.compare(old.value, new.value)
        if _says_done(old) and not _says_done(new) and old.framing == new.framing:
            findings.append(Finding("framing", "", "ends with [DONE]", "does not", profile))
    is_full = is_greedy and (are_alike or are_paired)
    return Comparison("full" if is_full else "shape", findings, filled_fields(old.value))


def _says_done(reply: Reply) -> bool:
    return reply.is_stream and reply.data.rstrip().endswith(b"[DONE]")
