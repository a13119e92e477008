"""JAX's persistent compilation cache, switched for the length of one command and then put back."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import jax
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from zoo.files import cache_dir


@contextlib.contextmanager
def compilation_cache() -> Iterator[None]:
    """Keep compiled programs in the zoo's cache, unless the user has set up a cache or ours cannot be written."""
    if jax.process_count() > 1 and jax.default_backend() == "cpu":  # see `initialize` for why
        with no_compilation_cache():
            yield
        return
    folder = cache_dir() / "compiled"
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if jax.config.values["jax_compilation_cache_dir"] or not os.access(folder, os.W_OK):
        yield
        return
    with _configured(jax_compilation_cache_dir=str(folder), jax_persistent_cache_min_compile_time_secs=0.2):
        yield


def no_compilation_cache() -> contextlib.AbstractContextManager[None]:
    return _configured(jax_enable_compilation_cache=False)


@contextlib.contextmanager
def _configured(**settings: Any) -> Iterator[None]:
    def apply(settings: dict[str, Any]) -> None:
        for name, value in settings.items():
            jax.config.update(name, value)
        reset_cache()  # JAX reads these settings only once

    before = {name: jax.config.values[name] for name in settings}
    apply(settings)
    try:
        yield
    finally:
        apply(before)
