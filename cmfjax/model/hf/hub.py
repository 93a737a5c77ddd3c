"""Downloading from the Hugging Face hub, with its many errors as one kind."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from cmfjax.errors import InputError, UnsupportedError

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def download(
    model: str,
    check_config: Callable[[Path, str], object],
    fetch: Callable[[Callable[..., str]], str],
) -> Path:
    """The folder of `id` or `id@revision`. `fetch` is given a `snapshot_download` of it."""
    name, _, pinned = model.partition("@")
    if not _HUB_ID.fullmatch(name):
        raise InputError(f"{model} is neither a model folder nor a hub id such as owner/name")
    from huggingface_hub import errors, hf_hub_download, snapshot_download

    try:
        # The config comes first, so that an unsupported model costs no large download.
        config = Path(hf_hub_download(name, "config.json", revision=pinned or None))
        check_config(config, model)
        # Its folder is named for its commit, which the weights must share.
        return Path(fetch(partial(snapshot_download, name, revision=config.parent.name)))
    except (InputError, UnsupportedError):
        raise
    except errors.GatedRepoError:
        raise InputError(f"{model} is gated; accept its terms and run `hf auth login`") from None
    except errors.RevisionNotFoundError:
        raise InputError(f"{name} has no revision {pinned!r}") from None
    except errors.RepositoryNotFoundError:
        raise InputError(f"{model} is neither a folder here nor a model on the hub") from None
    except Exception as error:  # the hub client passes on whatever its HTTP library raises
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{model} is no folder here, and cannot be downloaded: {cause}") from None
