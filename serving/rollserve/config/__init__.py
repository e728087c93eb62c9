"""Reads a model's settings from its folder and the environment."""

from pathlib import Path

SAGEMAKER_MODEL_DIR = Path("/opt/ml/model")
API_KEY = "ROLLSERVE_API_KEY"  # the variable that the server and our own clients both read
MAX_DRAFT = 15  # tokens
VARIABLES = "ROLLSERVE_VARIABLES"  # a JSON object of more variables, for a CloudFormation template
