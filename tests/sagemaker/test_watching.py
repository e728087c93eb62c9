import json
import re
from datetime import datetime, timedelta, timezone
from unittest import mock

from moto.logs.models import LogsBackend

from tests.sagemaker.deploying import DEPLOY, IMAGE, NEW_IMAGE, UPDATE, scale
from tests.support.aws import BROKEN_IMAGE, NO_PING

GROUP = "/aws/sagemaker/Endpoints/chat"


def lines(result):
    """The instance and the message of each printed line."""
    return re.findall(r"(?m)^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ (.*)$", result.stdout)


def test_status_shows_an_endpoint_and_its_update_but_no_values(aws, cli):
    cli.succeeds(*DEPLOY, "org/name", "--env", "HF_TOKEN=hf_abcdefgh", "--env", "DSN=hunter2")
    scale(aws, 3)
    cli.refuses(*UPDATE, "--image", BROKEN_IMAGE)
    aws.control_plane.polls = 9
    assert cli(*UPDATE, "org/new", "--image", NEW_IMAGE, sleep=KeyboardInterrupt).exit_code == 130

    as_json, text = (cli.succeeds("status", "chat", *more).stdout for more in (["--json"], []))
    status = json.loads(as_json)
    assert (status["status"], status["config"]) == ("Updating", "chat")
    assert (status["failure_reason"], status["made_by_deploy"]) == (NO_PING, True)
    variant = {
        "name": "AllTraffic",
        "instance_type": "ml.c5.xlarge",
        "instances": 3,
        "desired_instances": 3,
        "image": IMAGE,
        "model_id": "org/name",
        "model_data": None,
        "variables": ["DSN", "HF_MODEL_ID", "HF_TOKEN", "MODEL_LOADING_TIMEOUT"],
        "subnets": [],
    }
    pending = status["pending_update"]
    assert status["variants"] == [variant]
    assert pending["variants"] == [variant | {"image": NEW_IMAGE, "model_id": "org/new"}]
    for line in "status +Updating", "  instances +3", f"Updating to {pending['config']}":
        assert re.search(f"(?m)^{line}$", text), text
    assert not re.search("hf_abcdefgh|hunter2|None", text)
    assert not re.search("hf_abcdefgh|hunter2", as_json)
    assert "no endpoint named other in us-east-1" in cli.refuses("status", "other")


def test_status_and_logs_of_components(aws, cli):
    cli.succeeds(*DEPLOY, "org/a", "--component", "a", "--cpus", 2, "--memory", 999, "--copies", 2)
    (component,) = json.loads(cli.succeeds("status", "chat", "--json").stdout)["components"]
    expected = {"name": "a", "status": "InService", "copies": 2, "cpus": 2, "memory_mb": 999}
    assert component.items() >= (expected | {"image": IMAGE, "model_id": "org/a"}).items()
    assert "\nComponent a\n" in cli.succeeds("status", "chat").stdout
    assert "Give --component, with one of: a." in cli.refuses("logs", "chat")
    aws.write_log("/aws/sagemaker/InferenceComponents/a", "AllTraffic/i-1", ["Ready"])
    assert lines(cli.succeeds("logs", "chat", "--component", "a")) == ["i-1 Ready"]


def test_logs_reads_every_page_since_a_time(aws, cli):
    aws.write_log(GROUP, "AllTraffic/i-1", ["old"], seconds_ago=7200)
    aws.write_log(GROUP, "AllTraffic/i-1", ["a", "b", "b"], seconds_ago=600)
    aws.write_log(GROUP, "AllTraffic/i-2", ["c", "d"])
    recent = ["i-1 a", "i-1 b", "i-1 b", "i-2 c", "i-2 d"]
    read = LogsBackend.filter_log_events

    def in_pairs(backend, group, streams, start, end, _, *rest):
        return read(backend, group, streams, start, end, 2, *rest)

    with mock.patch.object(LogsBackend, "filter_log_events", in_pairs):
        assert lines(cli.succeeds("logs", "chat")) == recent
    assert lines(cli.succeeds("logs", "chat", "--since", "3h")) == ["i-1 old", *recent]
    a_minute_ago = datetime.now(timezone.utc) - timedelta(minutes=1)
    since = f"{a_minute_ago:%Y-%m-%dT%H:%M:%SZ}"
    assert lines(cli.succeeds("logs", "chat", "--since", since)) == recent[-2:]
    assert "give an age such as" in cli.refuses("logs", "chat", "--since", "yesterday")
    assert "other has no log in us-east-1" in cli.refuses("logs", "other", "--follow")


def test_following_waits_for_the_log_and_prints_each_line_once(aws, cli):
    cli.succeeds(*DEPLOY, "org/name")
    assert "has logged nothing yet" in cli.refuses("logs", "chat")
    writes = [("i-1", ["old"], 900), ("i-1", ["a", "a"], 0), ("i-2", ["late"], 30)]

    def between_polls(_):
        if not writes:
            raise KeyboardInterrupt
        aws.write_log(GROUP, *writes.pop(0))

    followed = cli("logs", "chat", "--follow", sleep=between_polls)
    assert lines(followed) == ["i-1 old", "i-1 a", "i-1 a", "i-2 late"]
