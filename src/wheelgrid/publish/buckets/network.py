"""How to reach a service: its public address, and the proxy and certificates that the environment names."""

from collections.abc import Mapping
from urllib.parse import urlsplit

from wheelgrid.publish.address import Location


def aws_region(environ: Mapping[str, str]) -> str | None:
    return environ.get("AWS_REGION") or environ.get("AWS_DEFAULT_REGION") or None


def public_url(location: Location, environ: Mapping[str, str]) -> str:
    """The bucket's root, without the last slash."""
    if location.endpoint is None:
        region = aws_region(environ)
        host = f"s3.{region}.amazonaws.com" if region else "s3.amazonaws.com"
        # A dot in the name would not fit the service's certificate.
        return f"https://{host}/{location.bucket}" if "." in location.bucket else f"https://{location.bucket}.{host}"
    scheme, host = location.endpoint.split("://")
    if location.scheme == "bos" and host.endswith(".bcebos.com"):
        return f"{scheme}://{location.bucket}.{host}" if host.count(".") == 2 else location.endpoint
    return f"{location.endpoint}/{location.bucket}"


def proxies_for(url: str, environ: Mapping[str, str]) -> dict[str, str]:
    """The proxy to use, by scheme; empty if there is none."""

    def variable(name: str) -> str:
        return environ.get(name) or environ.get(name.upper(), "")

    target = urlsplit(url)
    exempt = [entry.strip().lstrip("*.").lower() for entry in variable("no_proxy").split(",") if entry.strip()]
    names = (f".{target.hostname}", f".{target.netloc}")
    proxy = variable(f"{target.scheme}_proxy")
    if not proxy or any(not entry or name.endswith(f".{entry}") for entry in exempt for name in names):
        return {}
    return {target.scheme: proxy if "://" in proxy else f"http://{proxy}"}


def certificates(environ: Mapping[str, str]) -> str | None:
    names = ("AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "SSL_CERT_FILE")
    return next((environ[name] for name in names if environ.get(name)), None)
