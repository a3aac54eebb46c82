"""Where a push's wheels go: the matrix file's [[publish]] and [cache] tables, and what the plan makes of them."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from wheelgrid.model.config.selector import Lower, Selector
from wheelgrid.model.config.table import Strings, Table
from wheelgrid.model.stored import Value


def _check_bucket_address(address: str | None) -> str | None:
    if address is not None and not address.startswith(("bos://", "s3://", "file://")):
        raise ValueError(f"'{address}' must start with bos://, s3:// or file://")
    return address


class Publish(Table):
    to: str = Field(description="The root of a package index: bos://, s3:// or file://.")
    latest: str | None = Field(None, description="An alias of `to` that follows the newest commit.")
    layout: Annotated[Literal["index", "flat"], Lower] = Field(
        "index", description="'index' gives each package a folder; 'flat' puts the wheels right under `to`."
    )
    branches: Strings = Field((), description="Globs on the pushed branch.")
    tags: Strings = Field((), description="Globs on the pushed tag.")
    when: Selector = Field(default_factory=Selector, description="The cells to publish; default: all.")
    require: Annotated[Literal["passed", "built"], Lower] = Field(
        "passed", description="What each of those cells must have reached."
    )
    endpoint: str | None = Field(None, description="The storage service's address.")

    _addresses = field_validator("to", "latest")(_check_bucket_address)

    @model_validator(mode="after")
    def _needs_refs(self) -> Self:
        if not self.branches and not self.tags:
            raise ValueError('give the refs that may publish, as branches = ["main"] or tags = ["v*"]')
        return self


class SharedCache(Table):
    url: str = Field(description="A folder in a bucket that anyone reads and only a push writes.")
    endpoint: str | None = Field(None, description="The storage service's address.")

    _addresses = field_validator("url")(_check_bucket_address)


class Publication(Value):
    """A [[publish]] entry, with its addresses written out for each cell that it selects."""

    entry: Publish
    to: dict[str, str]
    latest: dict[str, str] = {}
