"""Files from the Hugging Face Hub, through its own cache."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from zoo.errors import ZooError


def download(name: str, files: Sequence[str], progress: bool = False) -> Path:
    """The folder that holds those of `files` that "org/name" or "org/name@revision" has. It is named by the commit."""
    from huggingface_hub import errors, snapshot_download, utils

    repository, _, revision = name.partition("@")
    try:
        with contextlib.nullcontext() if progress else utils.disable_progress_bars():
            return Path(snapshot_download(repository, revision=revision or None, allow_patterns=list(files)))
    except errors.GatedRepoError:
        remedy = "It is gated: accept its terms on its page, then run `hf auth login` or set HF_TOKEN."
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError):
        remedy = "There is no such repository or revision. Check the name; for a private one, run `hf auth login`."
    except Exception as error:  # the Hub's errors and its HTTP client's share no base class
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        remedy = f"{cause}\nCheck the name and the network, or give a local folder."
    raise ZooError(f"Could not get {name} from the Hugging Face Hub. {remedy}")
