"""A chat template, and what rendering sample conversations has shown of it."""

import contextlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from rollserve.chat import probes
from rollserve.chat.formats import (
    CALL_ALIASES,
    CALL_FORMATS,
    HARMONY,
    HARMONY_THOUGHTS,
    THOUGHT_ALIASES,
    THOUGHT_FORMATS,
    CallFormat,
    ThoughtFormat,
)
from rollserve.chat.harmony import HarmonyParser
from rollserve.chat.parser import Expected, Piece, ResponseParser
from rollserve.chat.repairs import PLAINEST, Message, Needs, Tools, repair
from rollserve.config.settings import Settings
from rollserve.engine.tokenizer import BREAK, Tokenizer
from rollserve.errors import ChatTemplateError, describe

Parser = ResponseParser | HarmonyParser

_ROLES = frozenset(["system", "developer", "user", "assistant", "tool"])
# transformers 5 drops a message's null fields before a template sees them.
_RESTORE_NULLS = (
    "{% set restored = namespace(messages=[]) %}{% for m in messages %}"
    "{% set restored.messages = restored.messages + [dict(m, content=m.get('content'))] %}"
    "{% endfor %}{% set messages = restored.messages %}{{ '' }}"
)


def template_for(tokenizer: Tokenizer, settings: Settings, has_tools: bool) -> "ChatTemplate":
    """Returns the model's template. A few models have a second, for chats with tools."""
    pretrained = tokenizer.pretrained
    if not getattr(pretrained, "chat_template", None):
        raise ChatTemplateError(
            "The model has no chat template. Send a prompt, or set option.chat_template"
        )
    try:
        source = pretrained.get_chat_template(tools=probes.TOOLS if has_tools else None)
    except ValueError as error:
        raise _refusal(error) from None
    parsers = settings.tool_call_parser, settings.reasoning_parser
    return _probed(tokenizer, source, settings.default_chat_template_kwargs, *parsers)


class ChatTemplate:
    def __init__(
        self, tokenizer: Tokenizer, source: str, variables: str, calls: str, thoughts: str
    ) -> None:
        """Probes it. `calls` and `thoughts` are the names of parsers, or "auto"."""
        self.source = source
        self._tokenizer = tokenizer
        self._variables = {"documents": None, **json.loads(variables)}
        self.needs = Needs()
        self.call_parser: str | None = None  # None if it has calls in a format that we lack
        self.proved_call_parser: str | None = None  # the one that reads back what it writes
        self._learn_content()
        self._learn(probes.OF_TURNS, None)
        self.thought_parser = self._thought_parser(THOUGHT_ALIASES.get(thoughts, thoughts))
        # A tokenizer may have the tags for a sibling's sake, and then a schema must not wait.
        markup = self.thought_format[:2] if self.thought_format else ()
        self.may_think = bool(markup) and (thoughts != "auto" or any(m in source for m in markup))
        self._learn_tools()
        self._learn_calls()
        if (named := CALL_ALIASES.get(calls, calls)) in CALL_FORMATS:
            self.call_parser = named
        self._learn_histories()
        self.spaces = self._spaces_around_a_thought()

    @property
    def call_format(self) -> CallFormat | None:
        return CALL_FORMATS.get(self.call_parser or "")

    @property
    def thought_format(self) -> ThoughtFormat | None:
        return THOUGHT_FORMATS.get(self.thought_parser or "")

    def render(self, messages: Sequence[Message], tools: Tools | None, **variables: Any) -> str:
        """Returns a prompt. A shape that no probe had, and that is refused, is made plainest."""
        try:
            return self._render(self.needs, self.call_format, messages, tools, variables)
        except ChatTemplateError as refusal:
            for repairs in (PLAINEST, (*PLAINEST, "tools_in_prompt")):
                with contextlib.suppress(ChatTemplateError):
                    needs = _with(self.needs, repairs)
                    return self._render(needs, self.call_format, messages, tools, variables)
            raise refusal from None

    def image_order(self, messages: Sequence[Message]) -> list[int]:
        """Returns the numbers of a chat's images, in the order that its repairs leave them."""
        repaired, _ = repair(messages, None, self.needs, self.call_format)
        lists = (m["content"] for m in repaired if isinstance(m["content"], list))
        return [part["number"] for parts in lists for part in parts if part["type"] == "image"]

    def parser(self, calls: Expected, prompt: str) -> Parser:
        """Returns a parser for the reply to a prompt."""
        if self.thought_format is HARMONY_THOUGHTS or calls.format is HARMONY:
            return HarmonyParser(calls)
        return ResponseParser(calls, self.thought_format, self.opens_a_thought(prompt))

    def opens_a_thought(self, prompt: str) -> bool:
        thoughts = self.thought_format
        return thoughts is not None and prompt.rstrip().endswith(thoughts.opener.rstrip())

    def _learn_content(self) -> None:
        """Finds the roles whose text it drops or refuses, unless that is in a list of parts."""
        ways = [self.needs, Needs(always_tools=True), Needs(parts_for=_ROLES)]
        self._keep_first([probes.USER], None, ways)
        for role in ("system", "assistant"):
            if role not in self.needs.parts_for:
                messages = [probes.SYSTEM, probes.USER, probes.ASSISTANT, probes.LATER]
                messages = messages[:2] if role == "system" else messages[1:]
                as_parts = replace(self.needs, parts_for=self.needs.parts_for | {role})
                self._keep_first(messages, None, [self.needs, as_parts])
        self.needs = replace(self.needs, developer_as_system="developer" not in self.source)

    def _learn(self, among: Sequence[probes.Probe], tools: Tools | None) -> None:
        for messages, repairs in among:
            self._keep_first(
                messages, tools, [_with(self.needs, r.split()) for r in ("", *repairs)]
            )

    def _learn_tools(self) -> None:
        in_prompt = ["tools_in_prompt"]
        for messages in ([probes.USER], [probes.SYSTEM, probes.USER]):
            self._learn([(messages, in_prompt)], probes.TOOLS)
        self._learn([([probes.USER], ["whole_tools"])], probes.BARE_TOOLS)

    def _learn_calls(self) -> None:
        """Finds the format by rendering a call and parsing it back, or else by its opener."""
        ways = [_with(self.needs, way.split()) for way in probes.WAYS_TO_CALL]
        for needs in ways:
            for name, form in CALL_FORMATS.items():
                if self._comes_back(needs, form):
                    self.needs, self.call_parser, self.proved_call_parser = needs, name, name
                    return
        if self._keep_first([probes.USER, probes.calling(1)], probes.TOOLS, ways):
            return  # it writes calls, in a format that we lack
        hinted = self._hinted_format()
        self.needs = replace(self.needs, calls_as_content=True)
        self.call_parser = hinted or "hermes"
        if not hinted:  # even if it lists the tools, it does not say how to call one
            self.needs = replace(self.needs, tools_in_prompt=True)

    def _learn_histories(self) -> None:
        """Learns to give it past calls. What it still drops in silence must reach it as text."""
        if "tool" not in self.source:  # it may print any role, but its model has never met that one
            self.needs = replace(self.needs, results_as_user=True)
        for messages, repairs in probes.OF_CALLS:
            self._learn([(messages, repairs)], probes.TOOLS)
            if self._num_lost(self.needs, messages, probes.TOOLS):
                self._learn([(messages, ["calls_as_content results_as_user"])], probes.TOOLS)

    def _hinted_format(self) -> str | None:
        """Returns a format that we can write, if the template or the tokenizer has its opener."""
        for text in (self.source, " ".join(self._tokenizer.added_tokens.values())):
            for name, form in CALL_FORMATS.items():
                if form.spelling and form.openers[0] in text:
                    return name
        return None

    def _comes_back(self, needs: Needs, form: CallFormat) -> bool:
        """Whether a call that it renders is parsed, in that format, as that call."""
        schemas = {t["function"]["name"]: t["function"]["parameters"] for t in probes.TOOLS}
        calls = Expected(form, schemas)
        parser = HarmonyParser(calls) if form is HARMONY else ResponseParser(calls)
        pieces = parser.feed(self._reply(probes.calling(1), needs, form), is_last=True)
        try:
            arguments = json.loads(_text_of(pieces, "arguments"))
        except ValueError:
            return False
        return (_text_of(pieces, "name"), arguments) == ("forecast", probes.ARGUMENTS)

    def _thought_parser(self, wanted: str) -> str | None:
        """Returns the name that was set or, failing that, the format whose markup it has."""
        if wanted in THOUGHT_FORMATS or wanted == "none":
            return None if wanted == "none" else wanted
        reply = self._reply(probes.with_thought(probes.ASSISTANT), self.needs, None)
        for text in (reply, self.source):
            for name, form in THOUGHT_FORMATS.items():
                if form.closer in text and (form is not HARMONY_THOUGHTS or "<|channel|>" in text):
                    return name
        added = self._tokenizer.added_tokens.values()
        return "deepseek_r1" if "<think>" in self.source or "</think>" in added else None

    def _spaces_around_a_thought(self) -> tuple[str, str]:
        """Returns the whitespace that it writes before a thought's opener, and after its closer."""
        if not (thoughts := self.thought_format):
            return "", ""
        reply = self._reply(probes.with_thought(probes.ASSISTANT), self.needs, None)
        before = re.match(rf"\s*(?={re.escape(thoughts.opener)})", reply)
        after = re.search(rf"{re.escape(thoughts.closer)}(\s*){probes.ANSWER}", reply)
        return before[0] if before else "", after[1] if after else ""

    def _reply(self, message: Message, needs: Needs, form: CallFormat | None) -> str:
        """Returns the text that it has for an assistant's message, or none if it refuses that."""
        try:
            prompt, whole = (
                self._render(needs, form, messages, probes.TOOLS, self._prompting(messages))
                for messages in ([probes.USER], [probes.USER, message])
            )
        except ChatTemplateError:
            return ""
        if whole.startswith(prompt):
            return whole[len(prompt) :]
        # It writes the start of a reply otherwise for the past, so go back to a marker's end.
        shared = os.path.commonprefix([prompt, whole])  # noqa: RUF071
        return whole[max(shared.rfind(">"), shared.rfind("\n")) + 1 :]

    def _keep_first(self, messages: list[Message], tools: Tools | None, each: list[Needs]) -> bool:
        """Adopts the first of these under which a conversation renders whole, if there is one."""
        for needs in each:
            if self._num_lost(needs, messages, tools) == 0:
                self.needs = needs
                return True
        return False

    def _num_lost(self, needs: Needs, messages: list[Message], tools: Tools | None) -> int | None:
        """Returns how many of a probe's words are not in its prompt, or None if it is refused."""
        try:
            text = self._render(needs, self.call_format, messages, tools, self._prompting(messages))
        except ChatTemplateError:
            return None
        words = re.findall(r"[A-Z]+SHOWN", json.dumps([messages, tools]))
        return sum(word not in text for word in words)

    def _prompting(self, messages: list[Message]) -> dict[str, Any]:
        return self._variables | {"add_generation_prompt": messages[-1]["role"] != "assistant"}

    def _render(
        self,
        needs: Needs,
        form: CallFormat | None,
        messages: Sequence[Message],
        tools: Tools | None,
        variables: Mapping[str, Any],
    ) -> str:
        messages, tools = repair(messages, tools, needs, form)
        source = _RESTORE_NULLS + self.source if needs.null_content else self.source
        try:
            text: str = self._tokenizer.pretrained.apply_chat_template(
                messages, tools=tools, chat_template=source, tokenize=False, **variables
            )
            text.encode()  # raises on a lone surrogate
        except Exception as error:  # a template is a program, and may raise anything
            raise _refusal(error) from None
        return text


_probed = lru_cache(maxsize=16)(ChatTemplate)


def _with(needs: Needs, repairs: Sequence[str]) -> Needs:
    return replace(needs, **dict.fromkeys(repairs, True))  # type: ignore[arg-type]


def _text_of(pieces: Sequence[Piece], kind: str) -> str:
    return "".join(piece.text for piece in pieces if piece.kind == kind)


def _refusal(error: Exception) -> ChatTemplateError:
    reason = str(error) if type(error).__name__ == "TemplateError" else describe(error)
    reason = reason.replace(BREAK, "")[:500]
    return ChatTemplateError(f"The chat template refuses these messages: {reason}")
