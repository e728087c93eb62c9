from rollserve.messages.formatters import init_handler, input_formatter, prediction_handler

__all__ = ["init_handler", "input_formatter", "prediction_handler"]
