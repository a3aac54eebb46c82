"""A package index on loopback that serves the wheels in a folder, and can be made to misbehave."""

import base64
import json
import mmap
import ssl
import subprocess
import threading
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit

from packaging.utils import canonicalize_name
from support.wheels import sha256


@cache
def _digest(path, modified):
    return sha256(path)


def self_signed(folder):
    """A certificate for 127.0.0.1, and its key."""
    key, certificate = folder / "key.pem", folder / "authority.pem"
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test", "-keyout", key]
    subprocess.run([*request, "-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate], check=True)
    return certificate, key


class IndexServer:
    """Pages lie at FOLDER/NAME/, or at FOLDER/ in the flat style; wheels at FOLDER/FILE."""

    def __init__(self, folder, tls=None):
        self.folder, self._tls = folder, tls
        self.style = "html"  # or "json", or "flat"
        self.hashes = True
        self.wrong_hashes = {}
        self.upload_times = {}
        self.yanked = set()
        self.status = None
        self.headers = {}
        self.ranges = True
        # Requests whose path has this in it are answered 200, with a page that is no index.
        self.maintenance = None
        self.login = None
        # Each answer to a wheel's request breaks off after this many bytes.
        self.break_after = None
        self.requests = []
        self.bytes_sent = 0
        folder.mkdir(parents=True, exist_ok=True)

    def __enter__(self):
        handler = type("Handler", (_Handler,), {"index": self})
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
        if self._tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*self._tls)
            self._server.socket = context.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if self._tls else 'http'}://127.0.0.1:{self._server.server_port}/"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *raised):
        self._server.shutdown()
        self._server.server_close()

    def page(self, wheels, prefix):
        def digest(wheel):
            return self.wrong_hashes.get(wheel.name) or _digest(wheel.resolve(), wheel.stat().st_mtime_ns)

        if self.style == "json":
            files = [
                {
                    "filename": wheel.name,
                    "url": prefix + quote(wheel.name),
                    "hashes": {"sha256": digest(wheel)} if self.hashes else {},
                    "upload-time": self.upload_times.get(wheel.name),
                    "yanked": wheel.name in self.yanked,
                }
                for wheel in wheels
            ]
            page = {"meta": {"api-version": "1.0"}, "name": wheels[0].name.split("-")[0], "files": files}
            return "application/vnd.pypi.simple.v1+json", json.dumps(page)
        links = (
            f'<a href="{prefix}{quote(wheel.name)}{f"#sha256={digest(wheel)}" if self.hashes else ""}"'
            f"{' data-yanked' * (wheel.name in self.yanked)}>{wheel.name}</a><br>"
            for wheel in wheels
        )
        return "text/html", f"<!DOCTYPE html><html><body>{''.join(links)}</body></html>"


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        index = self.index
        index.requests.append((self.path, self.headers.get("Range")))
        path = index.folder / unquote(urlsplit(self.path).path).strip("/")
        if index.status:
            return self._send(index.status, headers=index.headers)
        if index.maintenance and index.maintenance in self.path:
            page = b"<html><body><h1>Back soon</h1><a href='https://status.invalid/'>Status</a></body></html>"
            return self._send(200, page, {"Content-Type": "text/html"})
        if index.login and self.headers.get("Authorization") != f"Basic {base64.b64encode(index.login).decode()}":
            return self._send(401)
        if path.is_file():
            return self._send_wheel(path)
        if index.style == "flat":
            wheels, prefix = sorted(path.glob("*.whl")), ""
        else:
            named = (w for w in path.parent.glob("*.whl") if canonicalize_name(w.name.split("-")[0]) == path.name)
            wheels, prefix = sorted(named), "../"
        if not wheels:
            return self._send(404)
        kind, page = index.page(wheels, prefix)
        return self._send(200, page.encode(), {"Content-Type": kind})

    def do_HEAD(self):
        self.do_GET()

    def _send_wheel(self, path):
        with path.open("rb") as file:
            data = memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
        headers, status = {"ETag": f'"{_digest(path.resolve(), path.stat().st_mtime_ns)[:20]}"'}, 200
        if self.index.ranges and (wanted := self.headers.get("Range")):
            first, _, last = wanted.removeprefix("bytes=").partition("-")
            start = int(first) if first else max(0, len(data) - int(last))
            end = min(int(last) + 1, len(data)) if first and last else len(data)
            headers["Content-Range"], status = f"bytes {start}-{end - 1}/{len(data)}", 206
            data = data[start:end]
        self._send(status, data, headers, self.index.break_after)

    def _send(self, status, body=b"", headers=None, limit=None):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        self.end_headers()
        limit = 0 if self.command == "HEAD" else limit
        try:
            self.wfile.write(body[:limit])
            self.index.bytes_sent += len(body[:limit])
        except ConnectionError:
            pass
