"""Where a pretrained network's files lie. Nothing here imports torch, so a login node can fetch them."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

from distgan.core.errors import PassingFault, UserError
from distgan.core.files import cache_root
from distgan.core.waits import waiting_for

DINOV2_FILES = ("config.json", "model.safetensors")
ALIGNMENT_MODEL = "facebook/dinov2-base"


@waiting_for("outside")
def model_folder(model: str, files: Sequence[str], remedy: str) -> Path:
    """`model` is a folder, or a name on the Hugging Face Hub, whose files are downloaded once."""
    folder = Path(model).expanduser()
    if not folder.is_dir():
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        cache = cache_root() / "weights"
        try:
            for file in files:
                held = try_to_load_from_cache(model, file, cache)  # a compute node may have no network to ask
                folder = Path(held if isinstance(held, str) else hf_hub_download(model, file, cache_dir=cache)).parent
        except Exception as error:  # the Hub's client raises its own, its HTTP library's and built-in errors
            raise PassingFault(f"Could not download '{model}' ({type(error).__name__}). {remedy}") from None
    if missing := [file for file in files if not (folder / file).is_file()]:
        raise UserError(f"'{folder}' has no {missing[0]}. {remedy}")
    return folder


def dinov2_folder(model: str, needed_by: str, default: str, named_by: str, way_out: str = "") -> Path:
    """`named_by` is the setting or variable that takes another model than the `default`."""
    if importlib.util.find_spec("transformers") is None:
        raise UserError(f"{needed_by} needs an optional part: pip install 'distgan[dinov2]'.{way_out}")
    remedy = (
        f"On a machine with internet, run `hf download {default} --local-dir FOLDER`, copy the folder here, "
        f"and set {named_by} to its path.{way_out}"
    )
    return model_folder(model, DINOV2_FILES, remedy)


def alignment_folder(model: str) -> Path:
    way_out = " Or train without it: loss.alignment=0."
    return dinov2_folder(model, "loss.alignment", ALIGNMENT_MODEL, "loss.alignment_network", way_out)
