"""A real S3 server on loopback, SeaweedFS, behind a front that logs requests and injects faults.

with seaweedfs(tool("weed"), folder) as port:  # slow to start: share it, and give each test its own prefix
    with S3Server(port) as s3:
        ...  # publish to s3://wheels/ with endpoint=s3.endpoint and the variables in s3.keys
"""

import http.client
import json
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from support.bos_server import ACCESS_KEY, BUCKET, SECRET_KEY, LoopbackServer, Request, Response

_PARTS = ("s3", "master", "volume", "filer")
_PORT_OPTIONS = [f"-{part}.port{kind}" for part in _PARTS for kind in ("", ".grpc")]
_NOT_FORWARDED = ("connection", "expect", "transfer-encoding")
_START_SECONDS = 120


class S3Server(LoopbackServer):
    """SeaweedFS serves no key that ends in '/', so for strangers the front answers as a website would."""

    def __init__(self, seaweedfs_port: int) -> None:
        super().__init__()
        self.keys = {
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self._port = seaweedfs_port

    def answer(self, request: Request, body: bytes) -> Response:
        page = "index.html" if not request.is_signed and request.target.endswith("/") else ""
        # The Host header stays as it is, because the signature covers it.
        headers = {name: value for name, value in request.headers.items() if name not in _NOT_FORWARDED}
        with closing(http.client.HTTPConnection("127.0.0.1", self._port, timeout=60)) as connection:
            connection.request(request.method, request.target + page, body or None, headers)
            answer = connection.getresponse()
            kept = {k.title(): v for k, v in answer.getheaders() if k.lower() not in _NOT_FORWARDED}
            return Response(answer.status, answer.read(), kept)


@contextmanager
def seaweedfs(weed: Path, folder: Path) -> Iterator[int]:
    """Gives the S3 port. The bucket exists; anyone may read its keys, but not list them."""
    (folder / "data").mkdir(parents=True)
    credentials = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
    identities = [
        {"name": "publisher", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]},
        {"name": "anonymous", "actions": ["Read"]},
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    ports = _free_ports(len(_PORT_OPTIONS))
    command = [
        *(str(weed), "server", "-dir=data", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
        *("-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=1024"),
        *("-s3", "-s3.port.iceberg=0", "-s3.config=s3.json"),
        *("-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"),
        *(f"{option}={port}" for option, port in zip(_PORT_OPTIONS, ports, strict=True)),
    ]
    with (folder / "weed.log").open("wb") as log:
        process = subprocess.Popen(command, cwd=folder, env={"HOME": str(folder)}, stdout=log, stderr=log)
    try:
        _make_bucket(ports[0], process, folder / "weed.log")
        yield ports[0]
    finally:
        process.kill()
        process.wait()
        # No option moves these sockets, which are named after the ports.
        for part, port in zip(_PARTS, ports[1::2], strict=True):
            Path(f"/tmp/seaweedfs-{part}-grpc-{port}.sock").unlink(missing_ok=True)


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [held.getsockname()[1] for held in sockets]


def _make_bucket(port: int, process: subprocess.Popen[bytes], log: Path) -> None:
    import boto3
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError

    client = boto3.Session(ACCESS_KEY, SECRET_KEY, region_name="us-east-1").client(
        "s3",
        endpoint_url=f"http://127.0.0.1:{port}",
        config=Config(retries={"total_max_attempts": 1}, proxies={}),
    )
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        try:
            if not client.list_buckets()["Buckets"]:
                client.create_bucket(Bucket=BUCKET)
            client.put_object(Bucket=BUCKET, Key="ready", Body=b"ready")
            return
        except (BotoCoreError, ClientError):
            time.sleep(0.1)
    raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text()[-2000:]}")
