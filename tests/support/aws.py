"""moto's server for the control plane and S3, with a real rollserve behind each endpoint."""

import socket
import time
from contextlib import ExitStack, contextmanager
from unittest import mock

import boto3
import httpx
from moto.sagemaker.models import FakeEndpoint, FakeEndpointConfig, Model, SageMakerModelBackend
from moto.server import ThreadedMotoServer

from tests.support.server import Server

BUCKET = "models"
ROLE = "arn:aws:iam::123456789012:role/serve"
REPOSITORY = "123456789012.dkr.ecr.us-east-1.amazonaws.com/rollserve"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _without_blanks(resource):
    """moto describes unset structures as empty. AWS leaves them out, and the SDK counts on that."""
    describe = resource.response_object.fget

    def tidy(self):
        return {key: None if value == {} else value for key, value in describe(self).items()}

    return mock.patch.object(resource, "response_object", property(tidy))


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

    def client(self, service):
        return boto3.Session().client(service, endpoint_url=self.url)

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
            *(item["Key"] for item in self.s3.list_objects_v2(Bucket=BUCKET).get("Contents", ())),
        ]

    @contextmanager
    def hosting(self, env=None):
        """Creating an endpoint starts a server on its model's data, and fails if that does."""
        create = SageMakerModelBackend.create_endpoint

        def create_and_start(backend, endpoint_name, endpoint_config_name, tags):
            endpoint = create(backend, endpoint_name, endpoint_config_name, tags)
            (variant,) = backend.endpoint_configs[endpoint_config_name].production_variants
            container = backend.describe_model(variant["ModelName"]).primary_container
            prefix = container.get("ModelDataSource", {}).get("S3DataSource", {}).get("S3Uri")
            data = filter(None, [container.get("ModelDataUrl"), prefix])
            variables = self.env | (env or {}) | container.get("Environment", {})
            server = Server(*data, "--port", self.port, env=variables, wait=False)
            if "Ready in" not in servers.enter_context(server).wait_for_log("Ready in|Error: ")[0]:
                server.exit_status()
                endpoint.endpoint_status = "Failed"
                endpoint.failure_reason = (
                    "The primary container did not pass the ping health check."
                )
                self._keep_log(endpoint_name, server.log)
            return endpoint

        with (
            ExitStack() as servers,
            mock.patch.object(SageMakerModelBackend, "create_endpoint", create_and_start),
            _without_blanks(Model),
            _without_blanks(FakeEndpointConfig),
            _without_blanks(FakeEndpoint),
        ):
            yield

    def _keep_log(self, endpoint_name, log):
        logs, now = self.client("logs"), int(time.time() * 1000)
        group = {"logGroupName": f"/aws/sagemaker/Endpoints/{endpoint_name}"}
        logs.create_log_group(**group)
        logs.create_log_stream(**group, logStreamName="AllTraffic/i-1")
        events = [{"timestamp": now, "message": line} for line in log.splitlines() if line]
        logs.put_log_events(**group, logStreamName="AllTraffic/i-1", logEvents=events)


@contextmanager
def fresh_aws(cache):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        url = "http://{}:{}".format(*server.get_host_and_port())
        httpx.post(f"{url}/moto-api/reset", trust_env=False)
        yield Aws(url, cache)
    finally:
        server.stop()
