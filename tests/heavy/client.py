"""Runs inside a container that has no network: client.py PORT (get | post | invoke | stream) ..."""

import json
import sys
from urllib.request import urlopen

import boto3

from rollserve.sagemaker import records

port, verb, *arguments = sys.argv[1:]
url = f"http://127.0.0.1:{port}"
if verb in ("get", "post"):
    route, *body = arguments
    print(urlopen(url + route, *map(str.encode, body)).read().decode())
    sys.exit()

keys = {"aws_access_key_id": "unused", "aws_secret_access_key": "unused"}
runtime = boto3.client("sagemaker-runtime", "us-east-1", endpoint_url=url, **keys)
call = {"EndpointName": "local", "ContentType": "application/json", "Body": arguments[0]}
if verb == "invoke":
    print(runtime.invoke_endpoint(**call)["Body"].read().decode())
else:
    print(json.dumps(list(records(runtime.invoke_endpoint_with_response_stream(**call)))))
