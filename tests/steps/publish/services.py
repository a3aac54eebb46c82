"""A real pypiserver, and loopback stand-ins for what only PyPI and GitHub have."""

import base64
import hashlib
import http.client
import itertools
import json
import os
import re
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from html import escape
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

from support.project import wait_until

INDEX_TOKEN, GITHUB_TOKEN = "pypi-stand-in-token", "ghs_stand_in_token"


@contextmanager
def pypiserver(folder, *options):
    """Yields its URL. It keeps its wheels in FOLDER/packages."""
    (folder / "packages").mkdir(parents=True)
    hashed = base64.b64encode(hashlib.sha1(INDEX_TOKEN.encode()).digest()).decode()
    (folder / "passwords").write_text(f"__token__:{{SHA}}{hashed}\nalice:{{SHA}}{hashed}\n")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "pypiserver", "run", "-i", "127.0.0.1", "-p", str(port), "--disable-fallback"]
    command += ["-P", folder / "passwords", *options, folder / "packages"]
    with (folder / "log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:

        def answers():
            assert process.poll() is None, (folder / "log").read_text()
            with socket.socket() as client:
                return client.connect_ex(("127.0.0.1", port)) == 0

        try:
            wait_until(answers)
            yield f"http://127.0.0.1:{port}/"
        finally:
            process.kill()


def pip_install(target, *arguments, python=(sys.executable, "-m", "pip", "install", "--no-cache-dir")):
    env = {"HOME": str(target.parent), "PIP_CONFIG_FILE": os.devnull, "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    command = [*python, "--no-deps", "--target", target, *arguments]
    return subprocess.run(command, env=env, cwd=target.parent, capture_output=True, text=True)


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: object
    body: bytes

    @property
    def is_write(self):
        return self.method != "GET"


class Server:
    """`fault` may return an answer in place of the server's, "drop" to ignore a request, or "lose" its response."""

    def __init__(self):
        self.requests, self.fault, self._lock = [], lambda request: None, threading.RLock()

    def __enter__(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), type("Handler", (_Handler,), {"owner": self}))
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *raised):
        self._server.shutdown()
        self._server.server_close()

    @property
    def writes(self):
        return [request for request in self.requests if request.is_write]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        parts, size = urlsplit(self.path), int(self.headers.get("Content-Length", 0))
        query = {name: values[0] for name, values in parse_qs(parts.query).items()}
        request = Request(self.command, parts.path, query, self.headers, self.rfile.read(size))
        if len(request.body) < size:
            return
        self.owner.requests.append(request)
        if (fault := self.owner.fault(request)) == "drop":
            return
        with self.owner._lock:
            status, body, *headers = fault if isinstance(fault, tuple) else self.owner.answer(request)
        if fault == "lose":
            return
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", **dict(*headers), "Content-Length": len(data)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    do_POST = do_PATCH = do_DELETE = do_GET

    def log_message(self, *arguments):
        pass


class IndexFront(Server):
    """Stands before a pypiserver, and adds trusted publishing as PyPI and GitHub Actions document it."""

    def __init__(self, behind):
        super().__init__()
        self._behind, self._identities, self.trusts = urlsplit(behind).netloc, {"gitlab-identity"}, True

    @property
    def job_identity(self):
        return {"ACTIONS_ID_TOKEN_REQUEST_URL": f"{self.url}/id?api-version=2", "ACTIONS_ID_TOKEN_REQUEST_TOKEN": "job"}

    def answer(self, request):
        if request.path == "/_/oidc/audience":
            return 200, {"audience": "front"}
        if request.path == "/id":
            if (request.headers["Authorization"], request.query) != (
                "Bearer job",
                {"api-version": "2", "audience": "front"},
            ):
                return 401, {"message": "Unauthorized"}
            self._identities.add(identity := f"identity-{len(self.requests)}")
            return 200, {"value": identity}
        if request.path == "/_/oidc/mint-token":
            if (identity := json.loads(request.body)["token"]) not in self._identities or not self.trusts:
                error = {"code": "invalid-publisher", "description": f"no corresponding publisher for {identity}"}
                return 422, {"message": "Token request failed", "errors": [error]}
            # Each serves once.
            self._identities.remove(identity)
            return 200, {"success": True, "token": INDEX_TOKEN}
        connection = http.client.HTTPConnection(self._behind)
        connection.request(request.method, request.path.replace("/legacy/", "/"), request.body, dict(request.headers))
        with connection.getresponse() as response:
            return response.status, response.read(), {"Content-Type": response.headers.get("Content-Type", "")}


class GitHubServer(Server):
    """The repository acme/ops, after the REST API's documentation of releases and release assets.

    It has GitHub's awkward habits: a draft has no URL under its tag and a tag may have several, odd names are changed,
    a 502 leaves an empty asset behind, lists come in pages, and each asset is served as a binary file.
    """

    def __init__(self):
        super().__init__()
        self.releases, self.assets, self._ids = {}, {}, itertools.count(1)
        self.page_size, self.digests, self.immutable, self.bad_gateways = 4, True, False, 0

    def add_release(self, tag_name, body=None, draft=False, **fields):
        number = next(self._ids)
        self.releases[number] = {"id": number, "tag_name": tag_name, "body": body, "draft": draft, **fields}
        return self.releases[number]

    def add_asset(self, release, name, data, state="uploaded"):
        number, name = next(self._ids), re.sub(r"[^\w.+@-]", ".", name)
        self.assets[number] = {"id": number, "name": name, "state": state, "release": release["id"], "data": data}
        return self.assets[number]

    @property
    def files(self):
        return {asset["name"]: asset["data"] for asset in self.assets.values()}

    def page(self, tag):
        return f"{self.url}/acme/ops/releases/tag/{quote(tag)}"

    def answer(self, request):
        if request.path.startswith("/signed/"):
            # The file store refuses a request that has both a signature and a token.
            asset = self.assets.get(int(request.path.rpartition("/")[2]))
            refusal = (400, b"") if request.headers["Authorization"] else None if asset else (404, b"")
            return refusal or (200, asset["data"], {"Content-Type": "application/octet-stream"})
        if request.path.startswith("/acme/ops/releases/"):
            return self._site(*unquote(request.path).split("/", 5)[4:])
        if request.headers["Authorization"] != f"Bearer {GITHUB_TOKEN}":
            return 401, {"message": "Bad credentials"}
        match = re.fullmatch(r"/(api|uploads)/repos/acme/ops/releases/?(.*)", request.path)
        return (match and self._api(request, match[1], match[2].split("/"))) or (404, {"message": "Not Found"})

    def _published(self, tag):
        return next((r for r in self.releases.values() if r["tag_name"] == tag and not r["draft"]), None)

    def _assets_of(self, release):
        return [asset for asset in self.assets.values() if asset["release"] == release["id"]]

    def _signed(self, asset):
        return 302, b"", {"Location": f"{self.files_url}/signed/{asset['id']}"}

    def __enter__(self):
        # Files come from another host.
        self._store = Server().__enter__()
        self._store.answer, self.files_url = self.answer, self._store.url
        return super().__enter__()

    def __exit__(self, *raised):
        self._store.__exit__()
        super().__exit__()

    def _site(self, part, rest):
        if part == "tag" and (release := self._published(rest)):
            # The page shows the notes. Its list of assets is loaded by a script.
            notes = re.sub(r"\[(.*?)\]\((.*?)\)", r'<a href="\2">\1</a>', escape(release["body"] or ""))
            return 200, f'<!DOCTYPE html><a href="/acme">acme</a>{notes}'.encode(), {"Content-Type": "text/html"}
        tag, _, name = rest.rpartition("/")
        assets = self._assets_of(release) if (release := self._published(tag)) else []
        return next((self._signed(asset) for asset in assets if asset["name"] == name), (404, b""))

    def _release_json(self, release):
        slug = f"untagged-{release['id']}" if release["draft"] else release["tag_name"]
        upload_url = f"{self.url}/uploads/repos/acme/ops/releases/{release['id']}/assets{{?name,label}}"
        immutable = self.immutable and not release["draft"]
        return {**release, "html_url": self.page(slug), "upload_url": upload_url, "immutable": immutable}

    def _asset_json(self, asset):
        digest = f"sha256:{hashlib.sha256(asset['data']).hexdigest()}" if self.digests else None
        return {key: asset[key] for key in ("id", "name", "state")} | {"size": len(asset["data"]), "digest": digest}

    def _paged(self, request, items):
        page = int(request.query.get("page", 1))
        more = {"Link": f'<{self.url}{request.path}?page={page + 1}>; rel="next"'}
        end = page * self.page_size
        return 200, items[end - self.page_size : end], more if items[end:] else {}

    def _api(self, request, host, path):
        release = self.releases.get(int(path[0])) if path[0].isdecimal() else None
        match [host, request.method, *path]:
            case ["api", "GET", ""]:
                return self._paged(request, [self._release_json(r) for r in reversed(self.releases.values())])
            case ["api", "POST", ""]:
                return 201, self._release_json(self.add_release(**json.loads(request.body)))
            case ["api", "GET", "tags", tag] if release := self._published(unquote(tag)):
                return 200, self._release_json(release)
            case ["api", "GET", "assets", number] if asset := self.assets.get(int(number)):
                wants_bytes = request.headers["Accept"] == "application/octet-stream"
                return self._signed(asset) if wants_bytes else (200, self._asset_json(asset))
            case ["api", "DELETE", "assets", number] if self.assets.pop(int(number), None):
                return 204, b""
            case ["api", "GET", _] if release:
                return 200, self._release_json(release)
            case ["api", "DELETE", _] if release:
                del self.releases[release["id"]]
                return 204, b""
            case ["api", "PATCH", _] if release:
                release.update(json.loads(request.body))
                return 200, self._release_json(release)
            case ["api", "GET", _, "assets"] if release:
                return self._paged(request, [self._asset_json(asset) for asset in self._assets_of(release)])
            case ["uploads", "POST", _, "assets"] if release:
                return self._upload(request, release)
        return None

    def _upload(self, request, release):
        name = request.query["name"]
        if not (request.headers["Content-Type"] and request.headers["Content-Length"]):
            return 400, {"message": "Bad Content-Length or Content-Type"}
        if self.immutable and not release["draft"]:
            return 422, {"message": "Cannot upload assets to an immutable release."}
        if any(asset["name"] == name for asset in self._assets_of(release)):
            error = {"resource": "ReleaseAsset", "code": "already_exists", "field": "name"}
            return 422, {"message": "Validation Failed", "errors": [error]}
        if self.bad_gateways and name.endswith(".whl"):
            self.bad_gateways -= 1
            self.add_asset(release, name, b"", "starter")
            return 502, b"<html>Bad Gateway</html>"
        return 201, self._asset_json(self.add_asset(release, name, request.body))
