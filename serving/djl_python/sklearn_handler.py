"""LMI's handler for predictive models, for a model.py that loads one with `@init_handler`."""

import inspect
import io
from typing import Any

import numpy as np

from djl_python.encode_decode import decode, decode_csv
from rollserve.errors import StartupError
from rollserve.messages import Input, Output, formatters

_model: Any = None


def handle(inputs: Input) -> Output | None:
    global _model
    if inputs.is_empty():
        _model = _load(inputs.get_properties()["model_dir"])
        return None
    features, accept = _features(inputs), inputs.get_property("Accept") or ""
    if features.ndim == 1:
        features = features.reshape(1, -1)
    predict = formatters.model_handlers.get("prediction")
    predictions = predict(features, _model) if predict else _predict(features)
    if write := formatters.decorated.output:
        return Output().add(_call(write, predictions, accept=accept))
    if "text/csv" in accept:
        np.savetxt(text := io.StringIO(), predictions, fmt="%s", delimiter=",")
        return Output().add(text.getvalue().rstrip()).add_property("Content-Type", "text/csv")
    output = Output().add_as_json({"predictions": predictions})
    return output.add_property("Content-Type", "application/json")


def _load(model_dir: str) -> Any:
    init = formatters.model_handlers.get("init")
    if (model := init(model_dir) if init else None) is None:
        raise StartupError(
            "rollserve reads no scikit-learn or XGBoost files. In model.py, return the model from "
            "an @init_handler, and list its library in requirements.txt."
        )
    return model


def _features(inputs: Input) -> Any:
    content_type = inputs.get_property("Content-Type") or ""
    if read := formatters.decorated.input:
        return _call(read, inputs, content_type=content_type)
    if "text/csv" in content_type:
        return decode_csv(inputs, require_headers=False)
    body = decode(inputs, content_type)
    return np.array(body["inputs"] if isinstance(body, dict) else body)


def _predict(features: Any) -> Any:
    if type(_model).__name__ == "Booster":  # XGBoost's own class, whose `predict` takes no array
        return _model.inplace_predict(features)
    return _model.predict(features)


def _call(formatter: formatters.Formatter, value: Any, **offered: str) -> Any:
    """Calls a formatter, with the keyword argument only if it takes a second one."""
    takes_more = len(inspect.signature(formatter).parameters) > 1
    return formatter(value, **offered) if takes_more else formatter(value)
