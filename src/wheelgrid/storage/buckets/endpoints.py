"""How to reach a service: its public URL, and the region and CA certificates that the environment names."""

from collections.abc import Mapping

from wheelgrid.machine.network import system_ca_bundle
from wheelgrid.storage.urls import Location


def aws_region(environ: Mapping[str, str]) -> str | None:
    """Returns the region that AWS's variables name."""
    return environ.get("AWS_REGION") or environ.get("AWS_DEFAULT_REGION") or None


def public_url(location: Location, environ: Mapping[str, str]) -> str:
    """Returns the URL of the bucket's root, without the last slash."""
    if location.endpoint is None:
        region = aws_region(environ)
        host = f"s3.{region}.amazonaws.com" if region else "s3.amazonaws.com"
        # A dot in the name would not fit the service's certificate.
        return f"https://{host}/{location.bucket}" if "." in location.bucket else f"https://{location.bucket}.{host}"
    scheme, host = location.endpoint.split("://")
    if location.scheme == "bos" and host.endswith(".bcebos.com"):
        return f"{scheme}://{location.bucket}.{host}" if host.count(".") == 2 else location.endpoint
    return f"{location.endpoint}/{location.bucket}"


def certificates(environ: Mapping[str, str]) -> str | None:
    """Returns the path of the CA certificates to trust."""
    names = ("AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "SSL_CERT_FILE")
    return next((environ[name] for name in names if environ.get(name)), system_ca_bundle())
