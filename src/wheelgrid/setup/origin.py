"""Where this installation of wheelgrid came from. Its bare name may be anyone's on a public index."""

import json
from importlib import metadata
from urllib.parse import urlsplit


def own_requirement() -> str | None:
    try:
        return requirement_from(metadata.distribution("wheelgrid").read_text("direct_url.json") or "")
    except metadata.PackageNotFoundError:
        return None


def requirement_from(direct_url: str) -> str | None:
    """A requirement that installs the same code on another machine; None for a local file or folder."""
    try:
        record = json.loads(direct_url)
        address = urlsplit(record["url"])
        if address.scheme not in ("https", "http", "ssh", "git"):
            return None
        login, _, host = address.netloc.rpartition("@")
        # Over http, even a lone user name may be a token.
        user = f"{login.partition(':')[0]}@" if login and address.scheme == "ssh" else ""
        url = f"{address.scheme}://{user}{host}{address.path}"
        if vcs := record.get("vcs_info"):
            url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
        return f"wheelgrid @ {url}" + (f"#subdirectory={record['subdirectory']}" if "subdirectory" in record else "")
    except (ValueError, KeyError, TypeError, AttributeError):
        return None
