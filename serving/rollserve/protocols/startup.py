"""Checks, before the first request, the defaults and parsers that requests will rely on."""

import logging

from rollserve.chat.formats import CALL_ALIASES, CALL_FORMATS, THOUGHT_ALIASES, THOUGHT_FORMATS
from rollserve.errors import RequestError, SettingsError
from rollserve.protocols.base import ServedModel
from rollserve.protocols.fields import check_fields
from rollserve.protocols.lmi import LmiParameters

logger = logging.getLogger(__name__)


def check_defaults(served: ServedModel) -> None:
    """Raises if every request that relied on the generation config would be refused."""
    settings = served.settings
    defaults = served.model_info.generation_config
    for key, value in defaults.items():
        try:
            LmiParameters.parse({key: value}).token_rules(served)
            check_fields("lmi", {key: value})
        except RequestError as error:
            raise SettingsError(
                f"The generation config asks for what cannot be served: {error}. Change that key, "
                f'or remove it by option.override_generation_config={{"{key}": null}}.'
            ) from None
    if defaults:
        listed = ", ".join(f"{key}={value}"[:200] for key, value in defaults.items())
        logger.info("Defaults from the generation config (option.generation_config): %s", listed)
    for key, name, known in (
        ("tool_call_parser", settings.tool_call_parser, (*CALL_FORMATS, *CALL_ALIASES)),
        (
            "reasoning_parser",
            settings.reasoning_parser,
            ("none", *THOUGHT_FORMATS, *THOUGHT_ALIASES),
        ),
    ):
        if name not in ("auto", *known):
            logger.warning(
                "option.%s=%s is not one of %s. The chat template's own format is used if it is "
                "one of those, and otherwise the chats that need it will be refused.",
                key,
                name,
                ", ".join(known),
            )
