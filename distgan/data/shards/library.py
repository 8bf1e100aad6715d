"""webdataset without torch, which it would import if it could. That takes seconds in each process."""

import functools
import importlib
import sys
from typing import Any


@functools.cache
def webdataset() -> Any:
    """The library's own fallback for a machine without torch has its writer and its grouping."""
    if "torch" in sys.modules:
        return importlib.import_module("webdataset")
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("webdataset")
    finally:
        # This copy stays private: a later import must give pipelines that a DataLoader takes.
        for name in [name for name in sys.modules if name.partition(".")[0] in ("torch", "webdataset")]:
            del sys.modules[name]
