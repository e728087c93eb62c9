from rollserve.messages.formatters import output_formatter
from rollserve.messages.request_io import RequestOutput, TextGenerationOutput

__all__ = ["RequestOutput", "TextGenerationOutput", "output_formatter"]
