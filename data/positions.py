"""A saved position's format, and the one function that migrates it.

The format rises whenever the same files come to give other batches.
"""

from collections.abc import Mapping
from typing import Any

from zoo.errors import ZooError

FORMAT = 3


def migrated(position: Mapping[str, Any]) -> dict[str, Any]:
    """In today's words. Its `format` stays, since it tells that the data may be read in another way now."""
    found = dict(position)
    found.setdefault("format", found.pop("rules", 1))
    if found["format"] > FORMAT:
        raise ZooError(
            f"The saved position has format {found['format']}; this release reads up to {FORMAT}. Upgrade nnx-zoo."
        )
    return found
