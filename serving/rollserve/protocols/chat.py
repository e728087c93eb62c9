"""OpenAI's chat completions."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from itertools import takewhile
from typing import Any

from rollserve.api_formats import ErrorBody
from rollserve.chat.formats import THOUGHT_ALIASES, THOUGHT_FORMATS
from rollserve.chat.parser import Expected, Piece
from rollserve.engine.tokenizer import Tokenizer
from rollserve.engine.types import Grammar, PromptImages, TokenEvent
from rollserve.errors import RequestError
from rollserve.protocols.base import Reply, ServedModel
from rollserve.protocols.openai import OpenAiBody, OpenAiHandler
from rollserve.protocols.replies import (
    AssistantMessage,
    ChatChoice,
    ChatLogprobs,
    ChatReason,
    Logprob,
    ToolCall,
)
from rollserve.protocols.schema import NumTop, Positive
from rollserve.protocols.templates import Conversation, Rendered
from rollserve.protocols.thoughts import placed, thought_in
from rollserve.protocols.tools import OffersTools, ToolUse, call_digits

_THINKS = re.compile(r"think|thought|reason|analysis", re.IGNORECASE)  # of a chat template


class ChatBody(OpenAiBody, OffersTools, Conversation):
    max_completion_tokens: Positive | None = None
    logprobs: bool = False
    top_logprobs: NumTop = 0
    add_special_tokens: bool = False  # which the template has written
    include_reasoning: bool = True

    def render(self, served: ServedModel) -> Rendered:
        return self.render_with(served, self.shown_tools() or None)

    def prompt_tokens(self, rendered: Rendered) -> tuple[list[int], PromptImages | None]:
        encode = partial(self.encode, rendered.served, "messages")
        token_ids = encode(rendered.text)
        if (text := rendered.sanitized(token_ids)) == rendered.text and not rendered.image_urls:
            return token_ids, None
        return rendered.served.with_images(text, rendered.image_urls, encode)


class ChatHandler(OpenAiHandler[ChatChoice]):
    body: ChatBody
    api = "chat"
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    _use = ToolUse()

    def parse(self, body: dict[str, Any]) -> None:
        parsed = self.read(ChatBody, body)
        default_length = self.served.model_info.generation_config.get("max_new_tokens")
        default_length = default_length and max(int(default_length), parsed.min_tokens)
        parsed.max_tokens = parsed.max_completion_tokens or parsed.max_tokens or default_length
        rendered = self._rendered = parsed.render(self.served)
        use = self._use = parsed.tool_use(template := rendered.template)
        self._require_a_thought_parser()
        if rendered.image_urls and body.get("mm_processor_kwargs"):
            raise RequestError("mm_processor_kwargs is only a setting here. Leave it out")
        token_ids, images = parsed.prompt_tokens(rendered)
        self.expect_replies(
            [(rendered.text, token_ids)],
            images=images,
            is_message=not parsed.continue_final_message,
            max_new_tokens=parsed.max_tokens,
            grammar=self._grammar(parsed),
            thought=thought_in(rendered) if parsed.stop else None,
            logprobs=parsed.logprobs,
            top_logprobs=parsed.top_logprobs,
        )
        self._parsers = [template.parser(use.calls, rendered.text) for _ in self.replies]
        markup = " ".join(self._parsers[0].markers)
        self._markers = _special_tokens_in(markup, self.served.model_info.tokenizer)
        adds_fields = parsed.logprobs or parsed.stream_options.continuous_usage_stats
        is_parsed = use.calls.schemas or template.thought_format
        self.chunks_are_text_alone = not (is_parsed or adds_fields)
        self._num_named = [0] * len(self.replies)

    def num_shared_tokens(self) -> int:
        prompt = self.replies[0].request.prompt
        preamble = self.served.model_info.tokenizer.encode(
            self._rendered.preamble(), len(prompt), self.body.add_special_tokens
        )
        same = (ours == its for ours, its in zip(preamble or (), prompt, strict=False))
        firsts = [start for start, _ in self.replies[0].request.image_digests]
        return min([sum(takewhile(bool, same)), *firsts])

    def error(self, error: Exception) -> tuple[int, str, ErrorBody]:
        if isinstance(error, RequestError):
            error = self._use.naming_the_tool(error)
        return super().error(error)

    def _grammar(self, body: ChatBody) -> Grammar | None:
        """Returns a forced call's grammar, or else the answer's, in whose place a call may come."""
        answer = body.constraint()
        if not (grammar := self._use.grammar or answer):
            return None
        may_call = body.response_format and not self._use.grammar
        return placed(grammar, self._rendered, self._use.calls if may_call else Expected())

    def _require_a_thought_parser(self) -> None:
        """Raises if the one that was set is missing, as reasoning would pass for an answer."""
        parser, template = self.served.settings.reasoning_parser, self._rendered.template
        if template.thought_format or parser in ("auto", "none"):
            return
        can_be_off = "enable_thinking" in template.source
        is_off = can_be_off and self._rendered.arguments.get("enable_thinking") is False
        if _THINKS.search(template.source) and not is_off:
            raise RequestError(
                f"The model's thoughts need option.reasoning_parser={parser}, and there are only "
                f"{', '.join([*THOUGHT_FORMATS, *THOUGHT_ALIASES])}. Set one of those, or none; "
                "or send a prompt"
            )

    def pieces(self, reply: Reply, events: list[TokenEvent], is_last: bool) -> Iterator[Piece]:
        """Parses more of a reply, and yields those of its pieces that the caller is to get."""
        text = "".join([self._markers.get(event.token_id, event.text) for event in events])
        for piece in self._parsers[reply.index].feed(text, is_last):
            self._num_named[reply.index] += piece.kind == "name"
            is_extra = self._num_named[reply.index] > 1 and not self.body.parallel_tool_calls
            if piece.kind == "content" or (
                self.body.include_reasoning if piece.kind == "reasoning" else not is_extra
            ):
                yield piece

    def has_called(self, reply: Reply) -> bool:
        return self._parsers[reply.index].has_called

    def choice(self, reply: Reply, index: int) -> ChatChoice:
        delta = self._delta(reply, reply.events)
        for call in delta.get("tool_calls", ()):
            del call["index"]
        nothing = None if "tool_calls" in delta and self.api_format in ("openai", "tgi") else ""
        return {
            "index": index,
            "message": {"role": "assistant", "content": nothing, **delta},
            "logprobs": self._logprobs(reply, reply.events) if self.body.logprobs else None,
            "finish_reason": self._finish_reason(reply),
        }

    def openings(self) -> list[ChatChoice]:
        """Opens each of several choices in order, which OpenAI's client needs."""
        if len(self.replies) == 1:
            return []
        delta = AssistantMessage(role="assistant", content="")
        return [
            ChatChoice(index=reply.index, delta=delta, logprobs=None, finish_reason=None)
            for reply in self.replies
        ]

    def choice_in_chunk(self, reply: Reply, event: TokenEvent) -> ChatChoice:
        delta = self._delta(reply, [event]) or AssistantMessage(content="")
        if reply.has_just_begun and len(self.replies) == 1:
            delta = {"role": "assistant", **delta}
        return {
            "index": reply.index,
            "delta": delta,
            "logprobs": self._logprobs(reply, [event]) if self.body.logprobs else None,
            "finish_reason": self._finish_reason(reply) if reply.finish_reason else None,
        }

    def _finish_reason(self, reply: Reply) -> ChatReason | None:
        reason = reply.openai_reason
        if reason == "stop" and self.has_called(reply) and not self._use.calls.forced:
            return "tool_calls"
        return reason if self.api_format in ("openai", "async", "tgi") else reply.finish_reason

    def _delta(self, reply: Reply, events: list[TokenEvent]) -> AssistantMessage:
        """Parses the events' text into content, reasoning and tool calls."""
        delta: AssistantMessage = {}
        for piece in self.pieces(reply, events, reply.finish_reason is not None):
            if piece.kind == "content":
                delta["content"] = (delta.get("content") or "") + piece.text
            elif piece.kind == "reasoning":  # under both its old name and vLLM's new one
                reasoning = delta.get("reasoning", "") + piece.text
                delta["reasoning_content"] = delta["reasoning"] = reasoning
            else:
                self._add_to_calls(delta.setdefault("tool_calls", []), piece, reply)
        return delta

    def _add_to_calls(self, calls: list[ToolCall], piece: Piece, reply: Reply) -> None:
        index = self._num_named[reply.index] - 1
        if piece.kind == "name":
            calls.append(
                {
                    "index": index,
                    "id": f"chatcmpl-tool-{call_digits(reply.request.id, index)}",
                    "type": "function",
                    "function": {"name": piece.text, "arguments": ""},
                }
            )
        elif calls:
            calls[-1]["function"]["arguments"] += piece.text
        else:
            calls.append({"index": index, "function": {"arguments": piece.text}})

    def _logprobs(self, reply: Reply, events: Iterable[TokenEvent]) -> ChatLogprobs:
        def entry(token_id: int, logprob: float) -> Logprob:
            token, piece = reply.tokenizer.spell(token_id), reply.tokenizer.piece(token_id)
            return {"token": token, "logprob": logprob, "bytes": list(piece)}

        content = []
        for event in events:
            if event.score:
                content.append(entry(event.token_id, event.score.logprob))
                content[-1]["top_logprobs"] = [entry(*top) for top in event.score.top]
        return {"content": content}


class OldTgiChatHandler(ChatHandler):
    """Chat for the `text-generation` package, which cannot read OpenAI's streams."""

    says_done = False

    @staticmethod
    def sent(body: dict[str, Any]) -> bool:
        """Whether that package sent a body. It alone sends all these fields, if only as null."""
        fields = {"repetition_penalty", "logit_bias", "top_logprobs", "n", "tool_choice"}
        return body.get("model") == "tgi" and body.keys() >= fields and not body["n"]

    def choice_in_chunk(self, reply: Reply, event: TokenEvent) -> Any:
        choice: Any = super().choice_in_chunk(reply, event)
        delta = choice["delta"] = {"role": "assistant", "tool_calls": None} | choice["delta"]
        if calls := delta["tool_calls"]:  # it takes one, with every field
            function = {"name": None} | calls[0]["function"]
            delta["tool_calls"] = {"id": "", "type": "function"} | calls[0] | {"function": function}
        return choice


@lru_cache(maxsize=64)
def _special_tokens_in(markup: str, tokenizer: Tokenizer) -> dict[int, str]:
    """Returns them by id. Their text is left out of a reply's, and a parser needs it."""
    return {token_id: name for name, token_id in tokenizer.special_tokens.items() if name in markup}
