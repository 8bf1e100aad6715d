"""Snapshots on the Hugging Face Hub, and telling their names from mistyped paths."""

import difflib
import re
from os import PathLike
from pathlib import Path

from distgan.core.errors import PassingFault, UserError
from distgan.core.hub import REPOSITORY, answers
from distgan.core.waits import waiting_for

_NAME = re.compile(rf"{REPOSITORY}(@[\w./-]+)?", re.ASCII)


def name_in(model: str | PathLike[str]) -> str | None:
    """`OWNER/NAME[@REVISION]`, if that is what `model` is. Near a local path, only `hf:` means the Hub."""
    text = str(model)
    if text.startswith("hf:"):
        return text.removeprefix("hf:").lstrip("/")
    if isinstance(model, str) and _NAME.fullmatch(text) and not Path(text.partition("/")[0]).exists():
        return None if suggestion(Path(text)) else text
    return None


@waiting_for("outside")
def fetch(name: str, file: str, commit: str | None = None) -> Path:
    """Download one file, or find it in the Hub's cache, and return its folder, which is named after the commit."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, HFValidationError

    repository, _, revision = name.partition("@")
    offline = not commit and not answers(repository, file)
    try:
        path = hf_hub_download(repository, file, revision=commit or revision or None, local_files_only=offline)
    except (OSError, EntryNotFoundError, HFValidationError) as error:
        cause = "it cannot be reached" if offline else type(error).__name__
        raise (PassingFault if offline else UserError)(
            f"There is no run or snapshot at '{name}', and the Hugging Face Hub gave no {file} under that name "
            f"({cause}). Check the path; for a Hub model, check the network "
            "and, if it is private, HF_TOKEN."
        ) from None
    return Path(path).parent


def fetch_beside(name: str, folder: Path, file: str) -> None:
    """Add a file of the same commit, so that a push in between cannot mix two models."""
    fetch(name, file, commit=folder.name)


def suggestion(missing: Path) -> str:
    """A sentence that names an existing path one slip away, or nothing."""
    found = next((parent for parent in missing.parents if parent.is_dir()), Path())
    wrong, *rest = missing.relative_to(found).parts
    for name in difflib.get_close_matches(wrong, [path.name for path in found.glob("*")]):
        if (meant := found.joinpath(name, *rest)).exists():
            return f" Did you mean '{meant}'?"
    return ""
