"""Reads the CloudWatch log of an endpoint or of an inference component."""

import logging
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, timezone

from botocore.exceptions import BotoCoreError, ClientError

from rollserve.errors import ToolError
from rollserve.sagemaker.resources import Json, Resources

logger = logging.getLogger(__name__)

_POLL_SECONDS = 2
# Each instance sends its log in batches, so a line can arrive after another instance's newer one.
_LATENESS_MS = 120_000
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def log_group(endpoint: str, component: str | None) -> str:
    if component:
        return f"/aws/sagemaker/InferenceComponents/{component}"
    return f"/aws/sagemaker/Endpoints/{endpoint}"


def parse_since(text: str) -> float:
    """Returns the Unix time for an age such as `15m`, or for an ISO 8601 time."""
    if age := re.fullmatch(r"(\d{1,9})([smhd])", text):
        return max(0, time.time() - int(age[1]) * _UNITS[age[2]])
    try:
        return max(0, datetime.fromisoformat(text.replace("Z", "+00:00")).timestamp())
    except (OverflowError, ValueError):
        raise ToolError(
            f"--since {text}: give an age such as 30s, 15m, 2h or 7d, or a time such as "
            "2027-01-31T09:00Z."
        ) from None


def log_lines(
    resources: Resources, endpoint: str, component: str | None, since: float, *, follow: bool
) -> Iterator[str]:
    """Yields each line of the log once, with its time and instance. A deleted endpoint's too."""
    logs, group = resources.client("logs"), log_group(endpoint, component)
    if not component:
        _check_has_own_log(resources, endpoint)
    start = int(since * 1000)
    seen: dict[tuple[str, str], int] = {}  # the timestamp of each event that a poll may repeat
    is_first = True
    while True:
        try:
            pages = logs.get_paginator("filter_log_events")
            for page in pages.paginate(logGroupName=group, startTime=start):
                for event in page["events"]:
                    if (key := (event["logStreamName"], event["eventId"])) not in seen:
                        seen[key] = event["timestamp"]
                        yield _line(event)
        except logs.exceptions.ResourceNotFoundException:
            if is_first:
                _explain_missing(resources, endpoint, component, follow)
        if not follow:
            if not seen:
                logger.info("Nothing was logged in that time. Try an earlier --since.")
            return
        start = max(start, max(seen.values(), default=0) - _LATENESS_MS)
        seen = {key: timestamp for key, timestamp in seen.items() if timestamp >= start}
        is_first = False
        time.sleep(_POLL_SECONDS)


def log_tail(resources: Resources, group: str, since: float) -> str:
    """Returns the last lines of a container that started after `since`, or "" if none is found.

    SageMaker's own failure reason usually says only that a ping failed.
    """
    with suppress(BotoCoreError, ClientError, StopIteration):
        logs, start = resources.client("logs"), int(since * 1000)
        streams = logs.describe_log_streams(
            logGroupName=group, orderBy="LastEventTime", descending=True
        )["logStreams"]
        # During an update the old instances keep logging, and have the latest lines.
        stream = next(stream for stream in streams if stream["creationTime"] >= start)
        events = logs.get_log_events(
            logGroupName=group, logStreamName=stream["logStreamName"], startTime=start, limit=15
        )["events"]
        if events:
            return "\nIts log ends:\n" + "\n".join(event["message"] for event in events)
    return ""


def _check_has_own_log(resources: Resources, endpoint: str) -> None:
    with suppress(ClientError):  # reading a log needs no right to SageMaker
        if components := resources.components(endpoint):
            raise ToolError(
                f"Each component of {endpoint} has its own log. Give --component, with one of: "
                f"{', '.join(components)}."
            )


def _explain_missing(
    resources: Resources, endpoint: str, component: str | None, follow: bool
) -> None:
    """Raises ToolError for a log that does not exist, unless it is worth waiting for."""
    name = component or endpoint
    if not resources.describe("inference_component" if component else "endpoint", name):
        raise ToolError(f"{name} has no log in {resources.region}. Check the name and --region.")
    if not follow:
        raise ToolError(
            f"{name} has logged nothing yet. Add --follow to wait. If it is in service, its role "
            "lacks logs:CreateLogGroup, logs:CreateLogStream or logs:PutLogEvents."
        )
    logger.info("%s has logged nothing yet. Waiting.", name)


def _line(event: Json) -> str:
    when = datetime.fromtimestamp(event["timestamp"] / 1000, timezone.utc)
    instance = event["logStreamName"].split("/", 1)[-1]  # after the variant's name
    return f"{when:%Y-%m-%dT%H:%M:%SZ} {instance} {event['message'].rstrip()}"
