"""Finding the storage credentials."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from wheelgrid.base.errors import ConfigError
from wheelgrid.model.config.publish import Publish, SharedCache
from wheelgrid.storage.urls import Location

_VARIABLES = {
    "bos": ("BOS_ACCESS_KEY_ID", "BOS_SECRET_ACCESS_KEY", "BOS_SESSION_TOKEN"),
    "s3": ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),
}


@dataclass(frozen=True, repr=False)
class Credentials:
    access: str
    secret: str
    token: str | None = None


def variable_names(scheme: str, credentials: str | None) -> list[str]:
    """Returns the variables of the access key, the secret key and the optional session token; none for a folder."""
    return [f"{name}_{credentials}" if credentials else name for name in _VARIABLES.get(scheme, ())]


def credentials_used(entries: Iterable[Publish], cache: SharedCache | None) -> dict[tuple[str, str | None], list[str]]:
    """Returns the variables that these tables read, by scheme and by the name of their credentials."""
    named = [(entry.to, entry.credentials) for entry in entries] + ([(cache.url, cache.credentials)] if cache else [])
    accounts = ((url.partition(":")[0], name) for url, name in named)
    return {account: names for account in accounts if (names := variable_names(*account))}


def read_secret(name: str, environ: Mapping[str, str]) -> str:
    """Returns a variable's value, without the line break that a pasted secret often ends in."""
    value = environ.get(name, "").strip()
    if not (value.isascii() and value.isprintable()):
        raise ConfigError(f"{name} holds a character that no credential has.", "Set it again.")
    return value


def find_credentials(location: Location, credentials: str | None, environ: Mapping[str, str]) -> Credentials | None:
    """Returns the credentials, or None where there are none to pass: for a folder, or where boto3 has its own."""
    if location.scheme == "file":
        return None
    names = variable_names(location.scheme, credentials)
    values = [read_secret(name, environ) for name in names]
    missing = [name for name, value in zip(names[:2], values, strict=False) if not value]
    if not missing:
        return Credentials(values[0], values[1], values[2] or None)
    if location.scheme == "s3" and not credentials and len(missing) == 2 and _boto3_finds_credentials():
        return None
    raise ConfigError(
        f"The credentials for {location} are missing: set {' and '.join(missing)}.",
        "Give them to the job that publishes, and to no other.",
    )


def _boto3_finds_credentials() -> bool:
    """Profiles and roles. This chain reads the process's own environment, and may ask the cloud host."""
    import boto3
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        return boto3.Session().get_credentials() is not None
    except (BotoCoreError, ClientError) as error:
        raise ConfigError(
            f"boto3 could not load its credentials ({type(error).__name__}).", "Check AWS_PROFILE and the AWS files."
        ) from None
