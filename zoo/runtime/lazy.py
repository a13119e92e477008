"""Package attributes that are imported on first use, so that `zoo --help` does not wait for JAX."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any

from zoo.runtime.versions import mismatch_explained


def attributes(package: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """A module `__getattr__` that takes each name from the submodule in `homes`; an empty home is a subpackage."""

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        with mismatch_explained():
            module = importlib.import_module(f"{package}.{homes[name] or name}")
        return getattr(module, name) if homes[name] else module

    return find
