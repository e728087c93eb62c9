"""Holds real replies to the OpenAPI document that a server publishes."""

import json
import re
from functools import cache

from jsonschema import Draft202012Validator


def records_of(response):
    """Each JSON record of a reply, in any of its framings."""
    kind = response.headers["content-type"]
    if kind == "application/json":
        return [response.json()]
    if kind == "application/jsonlines":
        assert response.text.endswith("\n")
        return list(map(json.loads, response.text.splitlines()))
    *events, rest = response.text.split("\n\n")
    assert (kind, rest) == ("text/event-stream", "")
    events = [re.sub(r"^event: .*\n", "", event) for event in events]
    assert all(event.startswith("data: ") for event in events)
    return [json.loads(event[6:]) for event in events if event != "data: [DONE]"]


def without_id(response):
    """A failure's text without its `request_id`, which must be that of its header."""
    named = f',"request_id":"{response.headers["x-request-id"]}"'
    assert named in response.text
    return response.text.replace(named, "")


class OpenApi:
    def __init__(self, server):
        self.document = server.http.get("/openapi.json").json()
        self.validator = cache(self._validator)

    def _validator(self, schema):
        components = {"components": self.document["components"]}
        return Draft202012Validator(json.loads(schema) | components)

    def validate(self, content, value):
        self.validator(json.dumps(content["schema"])).validate(value)

    def check(self, response):
        request = response.request
        operation = self.document["paths"].get(request.url.path, {}).get("post")
        if request.method != "POST" or not operation or "requestBody" not in operation:
            return response
        response.read()
        declared = operation["responses"]["200" if response.status_code == 200 else "default"]
        for record in records_of(response)[-8:]:
            self.validate(declared["content"][response.headers["content-type"]], record)
        return response
