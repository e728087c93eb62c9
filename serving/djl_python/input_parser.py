from rollserve.messages.formatters import input_formatter

__all__ = ["input_formatter"]
