"""Explaining a JAX and a Flax that do not fit together. Does not import JAX until an import has failed."""

import contextlib
import importlib
import importlib.metadata
import sys
from collections.abc import Iterator

from zoo.errors import ZooError

# The newest that are tested. On Python 3.11, JAX and Flax have no later releases.
WORKING = {"jax": "0.12.1", "flax": "0.12.12"} if sys.version_info >= (3, 12) else {"jax": "0.10.2", "flax": "0.12.8"}


@contextlib.contextmanager
def mismatch_explained() -> Iterator[None]:
    """If the body fails and Flax cannot be imported, the error names the installed versions and some that work."""
    try:
        yield
    except (ImportError, AttributeError, RuntimeError, TypeError):
        try:
            importlib.import_module("flax.nnx")
        except Exception as error:
            found = {name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "flax")}
            pair = " ".join(f"{name}=={version}" for name, version in WORKING.items())
            raise ZooError(
                f"jax {found['jax']} (jaxlib {found['jaxlib']}) and flax {found['flax']} do not work together: "
                f"{type(error).__name__}: {error}\nThis pair does: pip install {pair}\n"
                f"On an accelerator, give jax its extra too, as in 'jax[cuda13]=={WORKING['jax']}'."
            ) from error
        raise
