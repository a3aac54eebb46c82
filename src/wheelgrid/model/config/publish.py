"""Where a push's wheels go: the matrix file's [[publish]] and [cache] tables, and what the plan makes of them."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from wheelgrid.model.config.selector import Lower, Selector
from wheelgrid.model.config.table import Strings, Table
from wheelgrid.model.stored import Value


def _check_scheme(url: str) -> str:
    if not url.startswith(("bos://", "s3://", "file://")):
        raise ValueError(f"'{url}' must start with bos://, s3:// or file://")
    return url


def _read_credentials_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]*", name):
        raise ValueError("give a name of letters, digits and '_', which ends the variables' names, and not a secret")
    return name.upper().replace("-", "_")


def _read_version(version: str) -> str:
    from packaging.version import Version

    return str(Version(version))


_Url = Annotated[str, AfterValidator(_check_scheme)]


class _Storage(Table):
    endpoint: str | None = Field(None, description="The storage service's URL.")
    credentials: Annotated[str, AfterValidator(_read_credentials_name)] | None = Field(
        None, description="NAME: use BOS_ACCESS_KEY_ID_NAME and so on, in place of the plain variables."
    )


class Publish(_Storage):
    to: _Url = Field(description="The root of a package index: bos://, s3:// or file://.")
    latest: _Url | None = Field(None, description="An alias of `to` that follows the newest commit.")
    layout: Annotated[Literal["index", "flat"], Lower] = Field(
        "index", description="'index' gives each package a folder; 'flat' puts the wheels right under `to`."
    )
    branches: Strings = Field((), description="Globs on the pushed branch.")
    tags: Strings = Field((), description="Globs on the pushed tag.")
    when: Selector = Field(default_factory=Selector, description="The cells to publish; default: all.")
    require: Annotated[Literal["passed", "built"], Lower] = Field(
        "passed", description="What each of those cells must have reached."
    )
    latest_version: Annotated[str, AfterValidator(_read_version)] | None = Field(
        None, description="`latest` also holds a copy of each wheel, named with this version."
    )
    after: Strings = Field((), description="Shell commands to run on the publishing host after the upload.")
    after_timeout: int = Field(600, gt=0, description="Seconds that each of those commands may take.")

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if not self.branches and not self.tags:
            raise ValueError('give the refs that may publish, as branches = ["main"] or tags = ["v*"]')
        if self.latest_version and not self.latest:
            raise ValueError("latest-version names the copies in `latest`, so give that too")
        return self


class SharedCache(_Storage):
    url: _Url = Field(description="A folder in a bucket that anyone reads and only a push writes.")


class Publication(Value):
    """A [[publish]] entry, with its URLs written out for each cell that it selects."""

    entry: Publish
    to: dict[str, str]
    latest: dict[str, str] = {}
    # A command that is the same for several cells is here once.
    after: tuple[str, ...] = ()
