"""A client of PyPI's upload API, and of the simple index that shows what was uploaded."""

import time
import uuid
from email.parser import HeaderParser
from pathlib import Path
from typing import Any
from urllib.parse import urljoin, urlsplit

from wheelgrid.base.errors import ConfigError
from wheelgrid.model.wheelfile import metadata_bytes
from wheelgrid.storage.buckets.base import TransientError
from wheelgrid.storage.destinations import project_of
from wheelgrid.storage.pages import parse_page
from wheelgrid.storage.services import credentials
from wheelgrid.storage.services.http import NOT_THE_SERVICE, FileBody, Http, parsed
from wheelgrid.storage.services.targets import Target

# PyPI's minted tokens last 15 minutes.
TOKEN_SECONDS = 600
_FORM_NAMES = {"classifier": "classifiers", "project_url": "project_urls"}


class Index:
    def __init__(self, target: Target, http: Http) -> None:
        """With trusted publishing this gets the token, so a wrong set-up shows before any upload."""
        self._target, self._http = target, http
        self._given = credentials.find_password("pypi", target.credentials, http.environ)
        self._password, self._since = self._given or self._mint(), time.monotonic()
        http.hide(self._password.secret)

    def sha256_of(self, name: str) -> str | None:
        """Returns the digest of the file that the index lists under this name; None if it lists none."""
        url = f"{self._target.check_url}{project_of(name)}/"

        def once() -> str | None:
            headers = {"Accept": "text/html", "Cache-Control": "max-age=0"}
            page = url
            for _ in range(5):
                response = self._http.send("GET", page, headers=headers, allow_redirects=False, auth=self._auth(page))
                if not response.is_redirect:
                    break
                page = urljoin(page, response.headers["Location"])
                # A server sends its clients to another index for a project that it lacks.
                if urlsplit(page).netloc != urlsplit(url).netloc:
                    return None
            if response.status_code == 404:
                return None
            if response.status_code != 200:
                advice = "Check the credentials, and that check-url is the URL that pip installs from."
                raise ConfigError(f"{url} cannot be read: {self._http.complaint(response)}.", advice)
            if not (link := parse_page(response.content, url).get(name)):
                return None
            file = urljoin(page, link.href)
            if not (sha256 := link.sha256 or self._http.sha256_at(file, auth=self._auth(file))):
                raise TransientError(f"it lists {name}, but does not serve it")
            return sha256

        return self._http.retried(f"read {url}", once)

    def upload(self, wheel: Path, sha256: str) -> str | None:
        """Makes one attempt. Returns the server's complaint if it refuses the file."""
        # GitLab's identity token can be used only once.
        if not self._given and not self._gitlab_identity() and time.monotonic() - self._since > TOKEN_SECONDS:
            self._password, self._since = self._mint(), time.monotonic()
        boundary, target = uuid.uuid4().hex, self._target
        part = f'--{boundary}\r\nContent-Disposition: form-data; name="{{}}"'
        head = "".join(f"{part.format(name)}\r\n\r\n{text}\r\n" for name, text in _form(wheel, sha256))
        head += f'{part.format("content")}; filename="{wheel.name}"\r\nContent-Type: application/octet-stream\r\n\r\n'
        # The action comes last: pypiserver would otherwise store the half of a file that a killed client leaves it.
        tail = f"\r\n{part.format(':action')}\r\n\r\nfile_upload\r\n--{boundary}--\r\n"
        response = self._http.send(
            "POST",
            target.url,
            data=FileBody(wheel, sha256, self._http.emit, head.encode(), tail.encode()),
            headers={"Content-Type": f"multipart/form-data; boundary={boundary}"},
            auth=self._auth(target.url),
            allow_redirects=False,
        )
        if response.status_code < 300:
            return None
        complaint = self._http.complaint(response)
        if response.status_code < 400 or response.status_code in (404, 405):
            raise ConfigError(f"{target.url} takes no uploads ({complaint}).", "Check its path, and its last slash.")
        if response.status_code in (401, 403):
            advice = f"They must be allowed to upload {project_of(wheel.name)}."
            raise ConfigError(f"{target.name} refused the credentials ({complaint}).", advice)
        return complaint

    def _auth(self, url: str) -> tuple[str, str] | None:
        """Only the server that takes the uploads gets the password."""
        is_own = urlsplit(url)[:2] == urlsplit(self._target.url)[:2]
        return (self._password.user, self._password.secret) if is_own else None

    def _gitlab_identity(self) -> str:
        return self._http.environ.get(credentials.ID_TOKEN, "").strip()

    def _mint(self) -> credentials.Password:
        """Trades the CI job's identity for a short-lived token."""
        environ, oidc = self._http.environ, urljoin(self._target.url, "/_/oidc/")

        def once() -> str:
            if not (identity := self._gitlab_identity()):
                identity = self._ask(
                    "value",
                    "GET",
                    environ[credentials.ID_REQUEST_URL],
                    params={"audience": self._ask("audience", "GET", f"{oidc}audience")},
                    headers={"Authorization": f"Bearer {environ[credentials.ID_REQUEST_TOKEN]}"},
                )
            self._http.hide(identity)
            return self._ask("token", "POST", f"{oidc}mint-token", json={"token": identity})

        self._http.hide(token := self._http.retried(f"get a token for {self._target.name}", once))
        return credentials.Password(credentials.TOKEN_USER, token)

    def _ask(self, key: str, method: str, url: str, **options: Any) -> str:
        response = self._http.send(method, url, allow_redirects=False, **options)
        if response.status_code != 200:
            raise ConfigError(
                f"Trusted publishing to {self._target.name} failed ({self._http.complaint(response)}).",
                "On the index, add a trusted publisher with this repository, workflow file and environment. "
                f"Or set {credentials.token_variable('pypi', None)}.",
            )
        if not isinstance(value := parsed(response, dict[str, object]).get(key), str) or not value:
            raise TransientError(NOT_THE_SERVICE)
        return value


def _form(wheel: Path, sha256: str) -> list[tuple[str, str]]:
    """The index takes a release's metadata from the form, not from the wheel."""
    metadata = HeaderParser().parsestr(metadata_bytes(wheel, wheel.name).decode(errors="replace"))
    fields = [(name.lower().replace("-", "_"), text) for name, text in metadata.items()]
    description = str(metadata.get_payload())
    return [
        ("protocol_version", "1"),
        ("filetype", "bdist_wheel"),
        ("pyversion", wheel.name.split("-")[-3]),
        ("sha256_digest", sha256),
        *((_FORM_NAMES.get(name, name), text) for name, text in fields if name.isidentifier()),
        *([("description", description)] if description.strip() else []),
    ]
