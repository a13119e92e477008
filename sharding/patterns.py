"""Picking parameters or layers by their paths, for freezing and for adapters."""

import contextlib
import fnmatch
import re
from collections.abc import Iterable, Mapping

from zoo.errors import ZooError

Layers = tuple[int, ...] | None  # of a stack; None for all of them, and for what is in no stack

SOME_LAYERS = re.compile(r"(?P<stack>[\w/]+?)/(?:(?P<only>-?\d+)|(?P<start>-?\d+)?:(?P<stop>-?\d+)?)(?P<rest>/.+)?")


def matching(patterns: Iterable[str], depths: Mapping[str, int | None], kind: str) -> dict[str, Layers]:
    """The paths that any pattern matches, each with its layers. `depths` has every path, with its stack's depth.

    A pattern is a glob or, failing that, a regular expression found in the path. After a stack's name it may have a
    layer's number or a Python slice, as in "blocks/:8" or "blocks/-1/mlp/*".
    """
    found: dict[str, Layers] = {}
    for pattern in patterns:
        if not isinstance(pattern, str) or not pattern:
            raise ZooError(f"A pattern is a text like 'attention' or 'blocks/*/kernel', not {pattern!r}.")
        own = dict.fromkeys(_paths(pattern, depths)) or _in_some_layers(pattern, depths)
        if not own:
            raise ZooError(
                f"The pattern {pattern!r} matches no {kind}. Layers are picked like 'blocks/0:2' or 'blocks/-1/mlp'. "
                f"The paths are: {', '.join(depths):.1500}."
            )
        for path, layers in own.items():
            before = found.get(path, ())
            both = None if layers is None or before is None else tuple(sorted({*before, *layers}))
            found[path] = None if both is not None and len(both) == depths[path] else both
    return found


def _paths(pattern: str, paths: Iterable[str]) -> list[str]:
    found = fnmatch.filter(paths, pattern)
    with contextlib.suppress(re.error):
        found = found or list(filter(re.compile(pattern).search, paths))
    return found


def _in_some_layers(pattern: str, depths: Mapping[str, int | None]) -> dict[str, Layers]:
    match = SOME_LAYERS.fullmatch(pattern)
    if not match:
        return {}
    if match["only"]:
        chosen = slice(int(match["only"]), int(match["only"]) + 1 or None)
    else:
        chosen = slice(*(bound and int(bound) for bound in (match["start"], match["stop"])))
    stacked = {path: depth for path, depth in depths.items() if depth and path.startswith(f"{match['stack']}/")}
    layers = {
        path: tuple(range(stacked[path])[chosen]) for path in _paths(match["stack"] + (match["rest"] or ""), stacked)
    }
    return {path: own for path, own in layers.items() if own}
