"""Planning where each cell's wheel is published."""

from collections.abc import Mapping

from wheelgrid.base.errors import ConfigError
from wheelgrid.model.config.publish import Publication, Publish
from wheelgrid.model.templates import fill
from wheelgrid.storage.urls import parse_folder


def plan_publication(entry: Publish, cells: Mapping[str, dict[str, str]], where: str) -> Publication:
    """Fills in an entry's URLs and commands for the cells that it selects."""
    chosen = {cell_id: values for cell_id, values in cells.items() if entry.when.matches(values)}
    if cells and not chosen:
        raise ConfigError(f"{where}.when matches no cell of a push.", "Correct it, or remove the entry.")

    def urls(key: str, template: str | None) -> dict[str, str]:
        filled = {cell: fill(template, values, where, (key,)) for cell, values in chosen.items() if template}
        for url in set(filled.values()):
            check_bucket_url(url, entry.endpoint, f"{where}.{key}")
        return filled

    commands = (
        command
        for template in entry.after
        for command in dict.fromkeys(fill(template, values, where, ("after", "command")) for values in chosen.values())
    )
    to, latest = urls("to", entry.to), urls("latest", entry.latest)
    return Publication(entry=entry, to=to, latest=latest, after=tuple(commands))


def check_bucket_url(url: str, endpoint: str | None, where: str) -> None:
    """Checks a bucket's URL. It runs on every event, so that a pull request finds the mistake before it is merged."""
    try:
        parse_folder(url, endpoint, {})
    except ConfigError as error:
        raise ConfigError(f"{where}: {error.problem}", error.next_step) from None
