"""Finds the API key that callers must send. It is the server's, and so no model's setting."""

import logging
from collections.abc import Mapping
from typing import NamedTuple

from rollserve.artifacts.locate import Deployment
from rollserve.config import API_KEY, tgi, vllm_container
from rollserve.config.entry_point import has_own_code
from rollserve.errors import SettingsError

logger = logging.getLogger(__name__)


class ApiKey(NamedTuple):
    values: tuple[str, ...]  # any of which will do
    guards: str = "/"  # the paths that begin so


def find_api_key(environ: Mapping[str, str], deployment: Deployment | None) -> ApiKey | None:
    """Returns ROLLSERVE_API_KEY; or else vLLM's; or TGI's, if the deployment looks like TGI's."""
    key = environ.get(API_KEY)
    if key is None and (vllms := _vllms_key(environ, deployment)):
        return vllms
    if key is None and environ.get("API_KEY"):  # TGI's name, which a user's handler may use too
        if deployment and _is_like_tgis(environ, deployment):
            key = environ["API_KEY"]
        else:
            logger.warning(
                "API_KEY is left to your handler, and guards nothing. For that, set %s.", API_KEY
            )
    if key is not None and not (key := key.strip()):  # as when a secret has failed to load
        raise SettingsError(f"The API key is empty. Give one, or unset {API_KEY}.")
    return ApiKey((key,)) if key else None


def _vllms_key(environ: Mapping[str, str], deployment: Deployment | None) -> ApiKey | None:
    """As in AWS's vLLM container, it leaves SageMaker's own routes open."""
    is_vllms = deployment and deployment.settings.profile == "vllm"
    names = (vllm_container.API_KEY, *(["VLLM_API_KEY"] if is_vllms else []))
    if (name := next((name for name in names if name in environ), None)) is None:
        return None
    try:
        values = tuple(vllm_container.words(environ[name]))
    except ValueError:  # a key that only begins like JSON
        values = (environ[name].strip(),)
    if not (values and all(values)):
        raise SettingsError(f"The API key is empty. Give one, or unset {name}.")
    logger.warning("%s guards only /v1/. For /invocations and the rest, set %s.", name, API_KEY)
    return ApiKey(values, "/v1/")


def _is_like_tgis(environ: Mapping[str, str], deployment: Deployment) -> bool:
    if deployment.script:  # which is often left in a folder that has since moved to TGI
        return any(map(environ.get, tgi.MARKS))
    return not (deployment.archive or has_own_code(deployment.model_dir, deployment.settings))
