"""How `distgan` and `distgan-eval` run a command, and how they end when the cause lies outside the program."""

import io
import os
import re
import sys
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import typer

from distgan.core.credentials import without_credentials
from distgan.core.errors import UserError, first_line
from distgan.core.files import locked

_NO_MEMORY = re.compile("out of memory|can't allocate memory")  # torch on CUDA and MPS, and on the CPU
_UsageError: Any = typer.BadParameter.__base__  # Click's, or that of Typer's own copy of Click


def new_app(**options: Any) -> typer.Typer:
    return typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None, **options)


def run_app(app: typer.Typer, words: list[str], name: str) -> NoReturn:
    """A mistake gives one message and no traceback."""
    try:
        sys.exit(app(list(map(_with_home, words)), prog_name=name, standalone_mode=False) or 0)
    except _UsageError as error:
        error.show(usage := io.StringIO())
        message, code = usage.getvalue(), error.exit_code
    except Exception as error:
        if not (cause := _outside_cause(error)):
            raise
        message, code = f"error: {cause}\n", 1
        sys.last_value = UserError(cause)  # for `ended_in_error`; the error itself would keep its frames alive
    _say_once(without_credentials(message))  # it may quote a URL, and a job's log is not private
    sys.exit(code)


def comma_list(text: str | None, convert: Callable[[str], Any], option: str) -> Any:
    """The value of an option such as --bands 3,2,1 as a tuple; None if it was not given."""
    try:
        return None if text is None else tuple(map(convert, text.split(",")))
    except ValueError:
        raise UserError(f"{option} takes numbers with commas between them, not {text!r}.") from None


def table(rows: Sequence[Sequence[object]]) -> str:
    cells = [list(map(str, row)) for row in rows]
    widths = [max(map(len, column)) + 2 for column in zip(*cells, strict=True)]
    return "\n".join("".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _outside_cause(error: Exception) -> str | None:
    """None for a fault of the program, which keeps its traceback."""
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"'{error.filename2 or error.filename}': {error.strerror}. Check the path, its permissions and the disk."
    if isinstance(error, UserError | OSError):
        return str(error)
    if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and _NO_MEMORY.search(str(error))):
        return (
            f"Memory ran out ({first_line(error) or 'on the host'}). Free some, or lower the batch "
            "size (in training, first train.micro_batch), the networks' width or the count."
        )
    return None


def _with_home(word: str) -> str:
    """A shell leaves the tilde in --out=~/grid.png alone, which would make a folder of that name."""
    option, equals, value = word.partition("=") if word.startswith("--") else ("", "", word)
    return option + equals + (os.path.expanduser(value) if value.startswith("~/") else value)


def _say_once(message: str) -> None:
    """The ranks on a machine share their launcher's folder, also before they have met. The first one speaks."""
    own = os.environ.get("TORCHELASTIC_ERROR_FILE")
    if not own or not os.access(shared := Path(own).parent.parent, os.W_OK):
        sys.stderr.write(message)
        return
    said = shared / f"distgan-error-{zlib.crc32(message.encode(errors='replace'))}"
    with locked(shared / "distgan-errors"):  # until it is out: the launcher ends all ranks as soon as one has left
        if not said.exists():
            print(message, end="", file=sys.stderr, flush=True)
            said.touch()
