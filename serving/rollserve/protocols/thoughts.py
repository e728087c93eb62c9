"""Gives the engine a chat's markup as tokens, so that grammars and stop strings spare a thought."""

from dataclasses import replace

from rollserve.chat.formats import HARMONY
from rollserve.chat.harmony import CALL_STARTS
from rollserve.chat.parser import Expected
from rollserve.engine.types import Grammar, Starts, Thought
from rollserve.protocols.templates import Rendered


def thought_in(rendered: Rendered) -> Thought | None:
    """Returns the tokens around the reply's thought, unless its prompt rules one out."""
    template, thoughts = rendered.template, rendered.template.thought_format
    if not thoughts:
        return None
    if template.opens_a_thought(rendered.text):
        return Thought((), _tokens(rendered, thoughts.closer))
    if not template.may_think or rendered.text.rstrip().endswith(thoughts.closer):
        return None
    opener = template.spaces[0] + thoughts.opener.rstrip()
    return Thought(_tokens(rendered, opener), _tokens(rendered, thoughts.closer))


def placed(grammar: Grammar, rendered: Rendered, instead: Expected) -> Grammar:
    """Returns a grammar that applies after any thought, and that a call may take the place of."""
    template, thought = rendered.template, thought_in(rendered)
    thoughts, form = template.thought_format, instead.format
    calls: list[str] = []
    if form:
        calls += CALL_STARTS if form is HARMONY else form.openers[:1]
        calls += [form.bare_start % name for name in instead.schemas if form.bare_start]

    def starts(before: str) -> Starts:
        answer = _tokens(rendered, before + (thoughts.answer if thoughts else ""))
        return Starts(answer, tuple(_tokens(rendered, before + call) for call in calls))

    grammar = replace(grammar, starts=starts(""))
    if not (thoughts and thought and len(thought.closer) == 1):  # or its end could be missed
        return grammar
    model_info = rendered.served.model_info
    openers = template.call_format.openers if template.call_format else ()
    banned = {i for i, name in model_info.tokenizer.added_tokens.items() if name in openers}
    return replace(
        grammar,
        thought=thought,
        starts_after_thought=starts(thoughts.next_message or template.spaces[1]),
        banned_in_thought=tuple((banned | model_info.eos_token_ids) - set(thought.closer)),
    )


def _tokens(rendered: Rendered, text: str) -> tuple[int, ...]:
    return tuple(rendered.served.model_info.tokenizer.encode_within(text))
