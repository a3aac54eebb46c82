"""Places in buckets. A URL is plain text: '#', '?' and '%' in it mean nothing special."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self
from urllib.parse import urlsplit

from wheelgrid.base.errors import ConfigError
from wheelgrid.base.secrets import without_credentials

# wheelgrid's own notes lie in folders of this name.
NOTES = ".wheelgrid"
_BUCKET_NAMES = {"bos": r"[a-z0-9][a-z0-9-]{1,61}[a-z0-9]", "s3": r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]"}


@dataclass(frozen=True)
class Location:
    """One bucket of one service, or this machine's file system."""

    scheme: str
    bucket: str = ""
    # None stands for AWS itself, and for the file system.
    endpoint: str | None = None

    def __str__(self) -> str:
        return f"{self.scheme}://{self.bucket}/"


@dataclass(frozen=True)
class BucketUrl:
    location: Location
    # A folder's key ends in '/', or is empty.
    key: str
    # The name of the credentials to write with. It is the same place under any.
    credentials: str | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return f"{self.location}{self.key}"

    def __truediv__(self, name: str) -> Self:
        return replace(self, key=self.key + name)


def parse_folder(
    text: str, endpoint: str | None, environ: Mapping[str, str], credentials: str | None = None
) -> BucketUrl:
    """Parses and checks the URL of a folder in a bucket."""
    scheme, _, rest = text.partition("://")
    bucket, _, path = rest.partition("/")
    shown = repr(without_credentials(text))
    parts = [part for part in path.split("/") if part]
    if any(part in (".", "..", NOTES) or "\\" in part or not part.isprintable() for part in parts):
        raise ConfigError(
            f"The URL {shown} holds '.', '..', '{NOTES}', a backslash or a control character.",
            "Correct it in the matrix, or rename the branch that put it there.",
        )
    key = "".join(f"{part}/" for part in parts)
    if scheme == "file":
        if bucket or not parts:
            raise ConfigError(f"{shown} names no folder by its whole path.", "Write it like file:///srv/wheels/.")
        return BucketUrl(Location(scheme), key)
    if scheme not in _BUCKET_NAMES or not re.fullmatch(_BUCKET_NAMES[scheme], bucket):
        raise ConfigError(
            f"{shown} names no bucket.",
            "Write bos://BUCKET/FOLDER/ or s3://BUCKET/FOLDER/, with 3 to 63 of a-z, 0-9 and '-' as BUCKET.",
        )
    if scheme == "bos":
        endpoint = endpoint or "bj.bcebos.com"
    else:
        endpoint = endpoint or environ.get("AWS_ENDPOINT_URL_S3") or environ.get("AWS_ENDPOINT_URL")
    return BucketUrl(Location(scheme, bucket, _read_endpoint(endpoint) if endpoint else None), key, credentials)


def _read_endpoint(text: str) -> str:
    """https, unless it says http: the BOS SDK would choose the other way."""
    url = (text if "://" in text else f"https://{text}").rstrip("/")
    try:
        valid = re.fullmatch(r"https?://[A-Za-z0-9_.:\[\]-]+", url) and urlsplit(url).port != 0
    except ValueError:
        valid = False
    if not valid:
        raise ConfigError(
            f"{without_credentials(url)!r} is not a storage endpoint.",
            "Write it like https://bj.bcebos.com, with no path and no password.",
        )
    return url
