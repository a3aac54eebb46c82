"""Writing a JSON object that is too large to build in memory."""

import json
from collections.abc import Iterator, Mapping


def json_lines(value: Mapping[str, object]) -> Iterator[str]:
    """Yields the object's text in pieces. A member that is an iterator becomes a list, with one item a line."""
    for number, (key, member) in enumerate(value.items()):
        yield f"{',' if number else '{'}\n  {json.dumps(key)}: "
        if isinstance(member, Iterator):
            yield "["
            yield from (f"{',' if count else ''}\n    {json.dumps(item)}" for count, item in enumerate(member))
            yield "\n  ]"
        else:
            yield json.dumps(member)
    yield "\n}\n"
