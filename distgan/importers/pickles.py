"""Reading other tools' pickles without running what they hold."""

import collections
import io
import pickle
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from distgan.core.errors import UserError

_SCALAR = np.float64().__reduce__()[0]
# Both peers store their best score as a NumPy scalar, whose module NumPy 2 renamed.
_NUMPY: list[Any] = [
    (_SCALAR, "numpy.core.multiarray.scalar"),
    (_SCALAR, "numpy._core.multiarray.scalar"),
    np.dtype,
    *(type(np.dtype(code)) for code in "?efdiq" + np.dtype("int64").char),
]
_EXPECTED_IN_STATE = re.compile(
    r"torch\.nn\.(modules\.activation|backends\.thnn)\.\w+|torch\._utils\._rebuild_\w+|torch\.(cuda\.)?\w+Storage"
    r"|numpy\._?core\.multiarray\.scalar|numpy\.dtype|_codecs\.encode|(builtins|__builtin__)\.set"
)


def read_tensors(path: Path) -> dict[str, Any]:
    with reading(path), torch.serialization.safe_globals(_NUMPY):
        content = torch.load(path, map_location="cpu", weights_only=True)
    if not isinstance(content, dict):
        raise UserError(f"'{path}' holds no state dict. Save one with torch.save(network.state_dict(), …).")
    return content


class Inert:
    """Stands for an object in a pickle, and keeps only the name of its class."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def read_plain_values(path: Path) -> dict[str, Any]:
    """A file's dicts, numbers and text, with an `Inert` for each object.

    BigGAN-PyTorch's config holds modules. Before torch 1.6 their source was saved too, which `weights_only` rejects.
    """

    class Reader(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if (module, name) == ("collections", "OrderedDict"):
                return collections.OrderedDict
            if not _EXPECTED_IN_STATE.fullmatch(f"{module}.{name}"):
                raise pickle.UnpicklingError(f"GLOBAL {module}.{name}")  # as torch says it
            return type(name, (Inert,), {})

        def persistent_load(self, reference: Any) -> Any:
            return reference[1] if reference[0] == "module" else None

    with reading(path):
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
                return dict(Reader(io.BytesIO(archive.read(name))).load())
        with path.open("rb") as stream:
            *_magic_version_and_platform, content = (Reader(stream).load() for _ in range(4))
        return dict(content)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (UserError, PermissionError):
        raise
    except Exception as error:  # a damaged pickle raises nearly anything
        if named := re.search(r"GLOBAL (\S+)", str(error)):
            raise UserError(
                f"'{path}' holds the pickled object '{named[1]}', and distgan never runs pickled code. If you trust "
                "the file, save it again with only its tensors and plain values."
            ) from None
        raise UserError(
            f"'{path}' is truncated, damaged or no PyTorch checkpoint ({type(error).__name__}). Copy it again; "
            "if it is a Git LFS pointer, run `git lfs pull`."
        ) from None
