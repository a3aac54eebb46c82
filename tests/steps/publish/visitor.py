"""A published index as a stranger sees it, read with none of wheelgrid's code."""

import hashlib
import json
from urllib.error import URLError
from urllib.request import ProxyHandler, build_opener

from pypi_simple import DistributionPackage, ProjectPage
from steps.publish.runs import Place, wheel_name

_opener = build_opener(ProxyHandler({}))


def get(url: str) -> bytes | None:
    try:
        with _opener.open(url) as response:
            return response.read()
    except URLError:
        return None


def links(place: Place, page: str = "simple/demo-ops/index.html") -> dict[str, DistributionPackage]:
    found = ProjectPage.from_html("demo-ops", get(place.url + page) or b"<html></html>", place.url + page)
    return {package.filename: package for package in found.packages}


def whole_wheels(place: Place, page: str = "simple/demo-ops/index.html") -> set[str]:
    """The page's wheels, after checking each with all that belongs to it."""
    found = links(place, page)
    for link in found.values():
        record = json.loads(get(link.url + ".cell.json"))
        assert sha256(get(link.url)) == link.digests["sha256"] == record["wheel"]["sha256"]
        assert sha256(get(link.url + ".metadata")) == link.metadata_digests["sha256"]
        assert sha256(get(link.url + ".lock.json")) == record["lock_sha256"]
    return set(found)


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def copy_of(place: Place, folder: str = "latest/demo-ops/") -> str:
    """The real name of the alias's copy with version 0, after checking that it has the bytes of that link."""
    url = place.url + folder + wheel_name("0")
    name = get(url + ".name").decode().removesuffix("\n")
    assert sha256(get(url)) == links(place, folder + "index.html")[name].digests["sha256"]
    return name
