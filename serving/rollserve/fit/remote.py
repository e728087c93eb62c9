"""Outlines a model's folder on S3 or on the Hub. Of the weights, it fetches only the headers."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import boto3
import huggingface_hub
from botocore.exceptions import BotoCoreError, ClientError

from rollserve.artifacts import hub, s3
from rollserve.artifacts.archive import is_archive
from rollserve.artifacts.gguf_files import choose_gguf_model, gguf_models_among, parts_of
from rollserve.artifacts.scratch import Scratch
from rollserve.errors import StartupError
from rollserve.files import read_json
from rollserve.fit.folders import Header, Outline, TensorHeader, header_length, parse_header

_LIST_SECONDS = 30


def unreadable_archive(uri: str) -> StartupError:
    return StartupError(
        f"{uri} is an archive, whose headers cannot be read without fetching all of it. "
        "Check a local copy, or the folder that it was made from."
    )


class S3Folder(Outline):
    """The objects under a prefix, or a GGUF file."""

    def __init__(self, uri: str, region: str | None) -> None:
        super().__init__(uri)
        if is_archive(uri):
            raise unreadable_archive(uri)
        self._bucket, key = s3.bucket_and_key(uri)
        with self._explaining_failure():
            self._client = boto3.Session(region_name=region or s3.default_region()).client("s3")
            objects = s3.list_objects(self._client, self._bucket, key)
            self._keys = {found.name: found.key for found in objects}
            self.sizes = {found.name: found.size for found in objects}
            self.fill(self.sizes, self._get)

    def header(self, file: Path) -> Header:
        with self._explaining_failure(self.name_of(file)):
            name = self.name_of(file)
            length = header_length(self._get(name, Range="bytes=0-7"))
            return parse_header(self._get(name, Range=f"bytes=0-{length - 1}"))

    def _get(self, name: str, **options: str) -> bytes:
        reply = self._client.get_object(Bucket=self._bucket, Key=self._keys[name], **options)
        return bytes(reply["Body"].read())

    @contextmanager
    def _explaining_failure(self, name: str = "") -> Iterator[None]:
        where = f"{self.source.rstrip('/')}/{name}" if name else self.source
        try:
            yield
        except (BotoCoreError, ClientError) as error:
            raise StartupError(
                f"Cannot read {where}: {error}. Check the name, and that you are logged in with "
                "s3:GetObject and s3:ListBucket on it."
            ) from None
        except (s3.SourceError, ValueError) as error:
            raise StartupError(f"Cannot read {where}: {error}.") from None


class HubFolder(Outline):
    """The files that the server would fetch from a repository. The Hub's cache is left alone."""

    gguf_file: Path | None = None

    def __init__(self, name: str, revision: str | None, token: str | None) -> None:
        super().__init__(name)
        self._repo_id, _, quant = name.partition(":")
        self._api, self._revision = huggingface_hub.HfApi(token=token), revision
        self._downloads = Scratch()
        self._cache = self._downloads.path  # made here, before several threads ask for it
        with hub.explaining_failure(self._repo_id, revision):
            info = self._api.model_info(
                self._repo_id, revision=revision, files_metadata=True, timeout=_LIST_SECONDS
            )
            self._revision = info.sha or revision
            self.sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
            files = self.sizes.keys()
            if quant or hub.has_only_gguf(files):
                remedy = f"Choose one, as in {self._repo_id}:Q4_K_M."
                chosen = choose_gguf_model(gguf_models_among(files), quant, self._repo_id, remedy)
                self.fill(parts_of(chosen), self._get)
                self.gguf_file = self.root / chosen
                return
            self.fill([n for n in files if n.endswith(".json") and "/" not in n], self._get)
            for weights in hub.weight_files(files, self.root):
                self.add(weights)
            for index in self.root.glob("*.index.json"):  # which may be of a copy that is not here
                if self._is_stale(index):
                    index.unlink()

    def size(self, file: Path) -> int:
        name = self.name_of(file)
        if not self.sizes.get(name):  # mirrors list no sizes
            with hub.explaining_failure(self._repo_id, self._revision):
                url = huggingface_hub.hf_hub_url(self._repo_id, name, revision=self._revision)
                self.sizes[name] = self._api.get_hf_file_metadata(url=url).size or 0
        if not self.sizes[name]:
            raise StartupError(f"The Hub gives no size for {name} in {self._repo_id}.")
        return self.sizes[name]

    def header(self, file: Path) -> Header:
        with hub.explaining_failure(self._repo_id, self._revision):
            found = self._api.parse_safetensors_file_metadata(
                self._repo_id, self.name_of(file), revision=self._revision
            )
        return {
            name: TensorHeader(
                own.dtype, tuple(own.shape), own.data_offsets[1] - own.data_offsets[0]
            )
            for name, own in found.tensors.items()
        }

    def unpacked_size(self) -> None:
        return None  # the server fetches one copy of the weights

    def _is_stale(self, index: Path) -> bool:
        shards = set(read_json(index).get("weight_map", {}).values())
        return not any((self.root / shard).exists() for shard in shards)

    def _get(self, name: str) -> bytes:
        path = self._api.hf_hub_download(
            self._repo_id, name, revision=self._revision, cache_dir=self._cache
        )
        return Path(path).read_bytes()
