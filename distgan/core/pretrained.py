"""Where a pretrained network's files lie. Nothing here imports torch, so a login node can fetch them."""

import importlib.util
import re
from collections.abc import Sequence
from pathlib import Path

from distgan.core.errors import PassingFault, UserError
from distgan.core.files import sha256_of, weights_cache
from distgan.core.hub import REPOSITORY
from distgan.core.waits import waiting_for

MODEL_FILES = ("config.json", "model.safetensors")
ALIGNMENT_MODEL = "facebook/dinov2-base"
BACKBONE_MODEL = "timm/mobilenetv3_small_100.lamb_in1k"


def model_folder(model: str, files: Sequence[str], remedy: str) -> Path:
    """`model` is a folder, or a name on the Hugging Face Hub, whose files are downloaded once."""
    folder = Path(model).expanduser()
    if not folder.is_dir():
        if not is_hub_name(model):
            raise UserError(f"'{model}' is neither a folder nor OWNER/NAME on the Hugging Face Hub. {remedy}")
        folder = _from_hub(model, files, remedy)
    if missing := [file for file in files if not (folder / file).is_file()]:
        raise UserError(f"'{folder}' has no {missing[0]}. {remedy}")
    return folder


def is_hub_name(model: str) -> bool:
    return bool(re.fullmatch(REPOSITORY, model, re.ASCII))


def public_name(model: str) -> str:
    """Where a folder lies is the user's own matter."""
    return Path(model).name if Path(model).is_absolute() else model


@waiting_for("outside")
def _from_hub(model: str, files: Sequence[str], remedy: str) -> Path:
    """Downloads go to distgan's cache, which a job can see; the Hub's own comes last."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    def held_in(cache: Path | None) -> Path | None:
        found = [try_to_load_from_cache(model, file, cache) for file in files]
        return Path(str(found[0])).parent if all(isinstance(each, str) for each in found) else None

    if folder := held_in(weights_cache()):  # a compute node may have no network to ask
        return folder
    try:
        paths = [hf_hub_download(model, file, cache_dir=weights_cache()) for file in files]
    except Exception as error:  # the Hub's client raises its own, its HTTP library's and built-in errors
        if folder := held_in(None):
            return folder
        raise PassingFault(f"Could not download '{model}' ({type(error).__name__}). {remedy}") from None
    return Path(paths[0]).parent


def dinov2_folder(model: str, needed_by: str, default: str, named_by: str, way_out: str = "") -> Path:
    """`named_by` is the setting or variable that takes another model than the `default`."""
    if importlib.util.find_spec("transformers") is None:
        raise UserError(f"{needed_by} needs an optional part: pip install 'distgan[dinov2]'.{way_out}")
    return model_folder(model, MODEL_FILES, _by_hand(model, default, named_by, way_out))


def _by_hand(model: str, default: str, named_by: str, way_out: str) -> str:
    return (
        f"On a machine with internet, run `hf download {model if is_hub_name(model) else default} --local-dir FOLDER`, "
        f"copy the folder here, and set {named_by} to its path.{way_out}"
    )


def backbone_folder(model: str) -> Path:
    way_out = " Or train without it: discriminator.backbone=null."
    return model_folder(model, MODEL_FILES, _by_hand(model, BACKBONE_MODEL, "discriminator.backbone", way_out))


def alignment_folder(model: str) -> Path:
    way_out = " Or train without it: loss.alignment=0."
    return dinov2_folder(model, "loss.alignment", ALIGNMENT_MODEL, "loss.alignment_network", way_out)


def alignment_checksum(model: str) -> str:
    """Of the weights, wherever they lie."""
    return sha256_of(alignment_folder(model) / MODEL_FILES[1])
