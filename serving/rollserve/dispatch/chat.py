"""Probes the chat template at start-up, and reports what was found."""

import logging

from rollserve.chat import probes
from rollserve.chat.template import template_for
from rollserve.config.settings import Settings
from rollserve.engine.tokenizer import Tokenizer
from rollserve.errors import ChatTemplateError
from rollserve.report import Report

logger = logging.getLogger(__name__)


def describe_chat_template(tokenizer: Tokenizer, settings: Settings, report: Report) -> None:
    if not getattr(tokenizer.pretrained, "chat_template", None):
        report.chat_template = "none"
        logger.warning(
            "The model has no chat template, so it takes prompts and refuses chats. "
            "To give it one, set option.chat_template."
        )
        return
    try:
        plain, with_tools = (template_for(tokenizer, settings, each) for each in (False, True))
        plain.render([probes.USER], None, add_generation_prompt=True)
    except ChatTemplateError as error:
        report.chat_template = f"fails: {str(error).partition(': ')[2]}"
        logger.warning("The chat template %s", report.chat_template)
        return
    report.chat_template = "renders"
    report.tool_call_parser, report.reasoning_parser = with_tools.call_parser, plain.thought_parser
    report.chat_repairs = with_tools.needs.names()
    logger.info(
        "The chat template's format for tool calls is %s, and for thoughts %s",
        report.tool_call_parser or "not one that rollserve has",
        report.reasoning_parser or "none",
    )
    if (found := with_tools.proved_call_parser) not in (None, with_tools.call_parser):
        report.warn(
            f"option.tool_call_parser is {settings.tool_call_parser}, but the chat template writes "
            f"calls as {found} reads them. Remove that setting, unless the model writes otherwise."
        )
