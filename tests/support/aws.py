"""moto's server for the control plane and S3, with a real rollserve behind each endpoint.

`ControlPlane` adds what moto lacks, as SageMaker's API reference describes it.
"""

import socket
import time
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime, timezone
from functools import cache, partialmethod
from types import SimpleNamespace
from unittest import mock
from uuid import uuid4

import boto3
import botocore.session
import httpx
from moto.core.responses import ActionResult
from moto.sagemaker.exceptions import ValidationError
from moto.sagemaker.models import FakeEndpointConfig, SageMakerModelBackend
from moto.sagemaker.responses import SageMakerResponse
from moto.server import ThreadedMotoServer
from werkzeug.serving import BaseWSGIServer

from tests.support.server import Server

BUCKET = "models"
ROLE = "arn:aws:iam::123456789012:role/serve"
REPOSITORY = "123456789012.dkr.ecr.us-east-1.amazonaws.com/rollserve"
BROKEN_IMAGE = f"{REPOSITORY}:broken-cpu"  # whose container never passes a health check
NO_PING = "The primary container did not pass the ping health check."


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@cache
def _instance_types():
    api = botocore.session.get_session().get_service_model("sagemaker")
    return api.shape_for("ProductionVariantInstanceType").enum


def _require(condition, message):
    if not condition:
        raise ValidationError(message=message)


def _now():
    return datetime.now(timezone.utc)


class ControlPlane:
    """Updates, inference components, changes that take time, and the fields that moto drops."""

    def __init__(self, start):
        self.start = start  # takes a log group and a container, and returns whether it is healthy
        self.polls = 0  # how many descriptions a change lasts for
        self.calls = []  # the name of each of OPERATIONS that was called
        self._described = {}  # by kind and name: the fields to add to moto's description
        self._components = {}
        self._changes = {}  # by ARN: the polls that are left, and what then happens

    OPERATIONS = (
        "create_model", "describe_model", "create_endpoint_config", "describe_endpoint_config",
        "delete_endpoint_config", "describe_endpoint", "update_endpoint", "delete_endpoint",
        "add_tags", "create_inference_component", "describe_inference_component",
        "update_inference_component", "delete_inference_component", "list_inference_components",
    )  # fmt: skip

    @contextmanager
    def installed(self):
        def handler(operation):
            by_moto = getattr(SageMakerResponse, operation, None)

            def handle(response):
                self.calls.append(operation)
                method, request = getattr(self, operation), dict(response.params)
                result = method(response.sagemaker_backend, request, lambda: by_moto(response))
                return result if isinstance(result, ActionResult) else ActionResult(result or {})

            return mock.patch.object(SageMakerResponse, operation, handle, create=True)

        backend = SageMakerModelBackend
        create, find = backend.create_endpoint, backend._get_resource_from_arn
        validate = backend.validate_production_variants

        def create_endpoint(backend, endpoint_name, endpoint_config_name, tags):
            # On the backend, as CloudFormation does not go through the API.
            _require(endpoint_name not in backend.endpoints, "Cannot create existing endpoint.")
            self._described.pop(("endpoint", endpoint_name), None)
            return self._start(backend, create(backend, endpoint_name, endpoint_config_name, tags))

        def validate_variants(backend, variants):  # one for inference components has no model
            validate(backend, [variant for variant in variants if "ModelName" in variant])

        def find_by_arn(backend, arn):
            return next((c for c in self._components.values() if c.arn == arn), None) or find(
                backend, arn
            )

        def validate_instance_type(_, name):
            _require(name in _instance_types(), f"Value '{name}' at 'instanceType' is not allowed")

        with ExitStack() as patches:
            for patch in (
                *map(handler, self.OPERATIONS),
                mock.patch.object(backend, "create_endpoint", create_endpoint),
                mock.patch.object(backend, "_get_resource_from_arn", find_by_arn),
                mock.patch.object(backend, "validate_production_variants", validate_variants),
                mock.patch.object(
                    FakeEndpointConfig, "validate_instance_type", validate_instance_type
                ),
            ):
                patches.enter_context(patch)
            yield

    def _describe(self, kind, name, by_moto):
        """moto describes unset structures as empty. AWS leaves them out, as the SDK expects."""
        fields = by_moto().result | self._described.get((kind, name), {})
        return {key: value for key, value in fields.items() if value not in ({}, [])}

    def _begin(self, resource, finish):
        self._changes[resource.arn] = [self.polls + 1, finish]
        self._poll(resource)

    def _poll(self, resource):
        if resource and (change := self._changes.get(resource.arn)):
            change[0] -= 1
            if not change[0]:
                self._changes.pop(resource.arn)[1]()

    def _is_healthy(self, backend, group, model_name):
        if model_name is None:  # an endpoint for inference components
            return True
        model = backend.describe_model(model_name)
        return self.start(f"/aws/sagemaker/{group}", model.primary_container or model.containers[0])

    def _variant_is_healthy(self, backend, endpoint, config_name):
        variant = backend.endpoint_configs[config_name].production_variants[0]
        group = f"Endpoints/{endpoint.endpoint_name}"
        return self._is_healthy(backend, group, variant.get("ModelName"))

    def create_model(self, backend, request, by_moto):
        _require(request["ModelName"] not in backend._models, "Cannot create existing model.")
        self._described["model", request["ModelName"]] = request
        return by_moto()

    def describe_model(self, backend, request, by_moto):
        return self._describe("model", request["ModelName"], by_moto)

    def create_endpoint_config(self, backend, request, by_moto):
        name = request["EndpointConfigName"]
        _require(name not in backend.endpoint_configs, "Cannot create existing configuration.")
        has_models = all("ModelName" in variant for variant in request["ProductionVariants"])
        _require(has_models or "ExecutionRoleArn" in request, "ExecutionRoleArn is required.")
        self._described["config", name] = request
        return by_moto()

    def describe_endpoint_config(self, backend, request, by_moto):
        return self._describe("config", request["EndpointConfigName"], by_moto)

    def delete_endpoint_config(self, backend, request, by_moto):
        # AWS only warns against this, and its SDK's version 2 does it. `deploy` must not.
        name = request["EndpointConfigName"]
        in_use = [endpoint.endpoint_config_name for endpoint in backend.endpoints.values()]
        tags = backend.endpoint_configs[name].tags if name in in_use else []
        _require("created-by" not in (tag["Key"] for tag in tags), "An endpoint uses this config.")
        return by_moto()

    def _start(self, backend, endpoint):
        def finish():
            is_healthy = self._variant_is_healthy(backend, endpoint, endpoint.endpoint_config_name)
            endpoint.endpoint_status = "InService" if is_healthy else "Failed"
            endpoint.failure_reason = None if is_healthy else NO_PING

        endpoint.endpoint_status = "Creating"
        self._begin(endpoint, finish)
        return endpoint

    def describe_endpoint(self, backend, request, by_moto):
        about = self._describe("endpoint", request["EndpointName"], by_moto)
        self._poll(backend.endpoints[request["EndpointName"]])
        return about

    def update_endpoint(self, backend, request, _):
        name, config_name = request["EndpointName"], request["EndpointConfigName"]
        backend.describe_endpoint(name)
        endpoint = backend.endpoints[name]
        _require(endpoint.endpoint_status == "InService", "Cannot update in-progress endpoint.")
        _require(config_name != endpoint.endpoint_config_name, "That config is already in use.")
        config = backend.describe_endpoint_config(config_name)
        variants = endpoint._process_production_variants(config["ProductionVariants"])
        excluded = request.get("ExcludeRetainedVariantProperties", [])
        if request.get("RetainAllVariantProperties"):
            (old,), (new,) = endpoint.production_variants, variants
            _require(old["VariantName"] == new["VariantName"], "The variant's name has changed.")
            if {"VariantPropertyType": "DesiredInstanceCount"} not in excluded:
                new["CurrentInstanceCount"] = old["DesiredInstanceCount"]
                new["DesiredInstanceCount"] = old["DesiredInstanceCount"]
        described = self._described.setdefault(("endpoint", name), {})
        described["PendingDeploymentSummary"] = {
            "EndpointConfigName": config_name,
            "ProductionVariants": variants,
            "StartTime": _now(),
        }
        if "DeploymentConfig" in request or not request.get("RetainDeploymentConfig"):
            described["LastDeploymentConfig"] = request.get("DeploymentConfig", {})

        def finish():  # a failed update leaves the endpoint InService, on its old config
            del described["PendingDeploymentSummary"]
            is_healthy = self._variant_is_healthy(backend, endpoint, config_name)
            if is_healthy:
                endpoint.endpoint_config_name, endpoint.production_variants = config_name, variants
            endpoint.failure_reason = None if is_healthy else NO_PING
            endpoint.endpoint_status = "InService"

        endpoint.endpoint_status = "Updating"
        self._begin(endpoint, finish)
        return {"EndpointArn": endpoint.arn}

    def delete_endpoint(self, backend, request, by_moto):
        name = request["EndpointName"]
        status = backend.describe_endpoint(name)["EndpointStatus"]
        _require(status not in ("Creating", "Updating"), "Cannot update in-progress endpoint.")
        hosted = self.list_inference_components(backend, {"EndpointNameEquals": name}, None)
        _require(not hosted["InferenceComponents"], "The endpoint has inference components.")
        return by_moto()

    def add_tags(self, backend, request, by_moto):  # moto would keep a key's old value too
        backend.delete_tags(request["ResourceArn"], [tag["Key"] for tag in request["Tags"]])
        return by_moto()

    def _component(self, request):
        name = request["InferenceComponentName"]
        _require(name in self._components, f'Could not find inference component "{name}".')
        return self._components[name]

    def _deploy_component(self, backend, component, request, status, status_on_failure):
        about = component.about
        model = request["Specification"].get("ModelName")

        def finish():
            group = f"InferenceComponents/{about['InferenceComponentName']}"
            if not self._is_healthy(backend, group, model):
                about.update(InferenceComponentStatus=status_on_failure, FailureReason=NO_PING)
                return
            about.update(InferenceComponentStatus="InService", FailureReason=None)
            about["Specification"] = request["Specification"]
            if (count := request.get("RuntimeConfig", {}).get("CopyCount")) is not None:
                about["RuntimeConfig"] = {"DesiredCopyCount": count, "CurrentCopyCount": count}

        about.update(InferenceComponentStatus=status, LastModifiedTime=_now())
        about["LastDeploymentConfig"] = request.get("DeploymentConfig")
        self._begin(component, finish)
        return {"InferenceComponentArn": component.arn}

    def create_inference_component(self, backend, request, _):
        name, endpoint = request["InferenceComponentName"], request["EndpointName"]
        _require(name not in self._components, "Cannot create existing inference component.")
        host = backend.describe_endpoint(endpoint)
        (variant,) = backend.endpoint_configs[host["EndpointConfigName"]].production_variants
        _require(host["EndpointStatus"] == "InService", "The endpoint is not in service.")
        _require("ModelName" not in variant, "Inference Components are not supported here.")
        _require(request["VariantName"] == variant["VariantName"], "There is no such variant.")
        arn = host["EndpointArn"].replace(f"endpoint/{endpoint}", f"inference-component/{name}")
        about = request | {"InferenceComponentArn": arn, "EndpointArn": host["EndpointArn"]}
        about |= {"CreationTime": _now(), "RuntimeConfig": {"CurrentCopyCount": 0}}
        component = SimpleNamespace(arn=arn, about=about, tags=request.get("Tags", []))
        self._components[name] = component
        return self._deploy_component(backend, component, request, "Creating", "Failed")

    def describe_inference_component(self, backend, request, _):
        about = dict((component := self._component(request)).about)
        self._poll(component)
        return about

    def update_inference_component(self, backend, request, _):
        component = self._component(request)
        _require(component.about["InferenceComponentStatus"] == "InService", "It is in progress.")
        return self._deploy_component(backend, component, request, "Updating", "InService")

    def delete_inference_component(self, backend, request, _):
        component = self._component(request)
        _require(component.arn not in self._changes, "Cannot delete an in-progress component.")
        component.about["InferenceComponentStatus"] = "Deleting"
        self._begin(component, lambda: self._components.pop(request["InferenceComponentName"]))

    def list_inference_components(self, backend, request, _):
        found = [component.about for component in self._components.values()]
        endpoint = request.get("EndpointNameEquals")
        return {"InferenceComponents": [c for c in found if endpoint in (None, c["EndpointName"])]}


class Aws:
    def __init__(self, url, cache):
        self.url, self.port = url, free_port()
        self.env = {
            "AWS_ENDPOINT_URL": url,
            "AWS_ENDPOINT_URL_SAGEMAKER_RUNTIME": f"http://127.0.0.1:{self.port}",
            "SERVING_DOWNLOAD_DIR": str(cache),
        }
        self.s3, self.sagemaker = self.client("s3"), self.client("sagemaker")
        self.s3.create_bucket(Bucket=BUCKET)
        self.control_plane = ControlPlane(self._pretend_to_start)

    def client(self, service):
        return boto3.client(service, endpoint_url=self.url)

    def upload(self, folder, prefix):
        for path in folder.rglob("*"):
            if path.is_file():
                self.s3.upload_file(str(path), BUCKET, f"{prefix}/{path.relative_to(folder)}")

    def inventory(self):
        """The names of all that there is."""
        return [
            *(item["EndpointName"] for item in self.sagemaker.list_endpoints()["Endpoints"]),
            *(
                c["EndpointConfigName"]
                for c in self.sagemaker.list_endpoint_configs()["EndpointConfigs"]
            ),
            *(item["ModelName"] for item in self.sagemaker.list_models()["Models"]),
            *(
                item["InferenceComponentName"]
                for item in self.sagemaker.list_inference_components()["InferenceComponents"]
            ),
            *(item["Key"] for item in self.s3.list_objects_v2(Bucket=BUCKET).get("Contents", ())),
        ]

    @contextmanager
    def hosting(self, env=None):
        """Deploying a model starts a server on its data, and fails if that does.

        There is one port, so a new server replaces the last, which is started again on a failure.
        """
        healthy = []

        def serve(container):
            running.close()
            prefix = container.get("ModelDataSource", {}).get("S3DataSource", {}).get("S3Uri")
            data = filter(None, [container.get("ModelDataUrl"), prefix])
            variables = self.env | (env or {}) | container.get("Environment", {})
            server = Server(*data, "--port", self.port, env=variables, wait=False)
            outcome = running.enter_context(server).wait_for_log("Ready in|Error: ")[0]
            return server, "Ready in" in outcome

        def start(group, container):
            server, is_healthy = serve(container)
            if is_healthy:
                healthy[:] = [container]
            else:
                server.exit_status()
                for last in healthy:
                    serve(last)
            self.write_log(group, f"AllTraffic/i-{uuid4().hex[:8]}", server.log.splitlines())
            return is_healthy

        with ExitStack() as running, mock.patch.object(self.control_plane, "start", start):
            yield

    def _pretend_to_start(self, group, container):
        if is_broken := container.get("Image") == BROKEN_IMAGE:
            self.write_log(group, f"AllTraffic/i-{uuid4().hex[:8]}", ["Error: it is broken"])
        return not is_broken

    def write_log(self, group, stream, lines, seconds_ago=0):
        logs, when = self.client("logs"), int((time.time() - seconds_ago) * 1000)
        with suppress(logs.exceptions.ResourceAlreadyExistsException):
            logs.create_log_group(logGroupName=group)
        with suppress(logs.exceptions.ResourceAlreadyExistsException):
            logs.create_log_stream(logGroupName=group, logStreamName=stream)
        events = [{"timestamp": when, "message": line} for line in lines if line]
        logs.put_log_events(logGroupName=group, logStreamName=stream, logEvents=events)


@contextmanager
def fresh_aws(cache):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    # Stopping waits for the server's next poll, which by default is up to half a second away.
    often = partialmethod(BaseWSGIServer.serve_forever, poll_interval=0.01)
    try:
        with mock.patch.object(BaseWSGIServer, "serve_forever", often):
            server.start()
            url = "http://{}:{}".format(*server.get_host_and_port())
            httpx.post(f"{url}/moto-api/reset", trust_env=False)
        aws = Aws(url, cache)
        with aws.control_plane.installed():
            yield aws
    finally:
        server.stop()
