"""A digest of a plug-in's code, so that nothing that it made is taken for the work of its next version."""

import ast
import functools
import hashlib
import importlib.machinery
import itertools
import operator
import sys
from pathlib import Path

from distgan.config.python_objects import LIBRARY_FOLDERS, PYTHON, provided
from distgan.config.settings import Settings

PLUGIN_KEYS = (
    *("generator.architecture", "discriminator.architecture", "discriminator.head", "discriminator.others"),
    *("loss.adversarial", "loss.d_terms", "loss.g_terms", "optim.g_optimizer", "optim.d_optimizer"),
)


def plugin_names(settings: Settings) -> dict[str, str]:
    """The user's own parts by setting. One of several goes by its name or its place, such as loss.d_terms.drift."""
    names: dict[str, str] = {}
    for key in PLUGIN_KEYS:
        value = operator.attrgetter(key)(settings)
        several = value.items() if isinstance(value, dict) else enumerate(value)
        names |= {key: value} if isinstance(value, str) else {f"{key}.{part}": name for part, name in several}
    return {key: name for key, name in names.items() if ":" in name}


def code_digests(settings: Settings) -> dict[str, str]:
    return {key: digest for key, name in plugin_names(settings).items() if (digest := running_code(name))}


def running_code(name: str) -> str | None:
    """Ask before the import, which may change `sys.path`. A later edit is not what this process runs."""
    if name.startswith(PYTHON):
        return provided[name].digest if name in provided else None
    return _first_digest(name)


@functools.cache
def _first_digest(name: str) -> str | None:
    return code_digest(name)


def code_digest(name: str) -> str | None:
    """Of `file.py:Name` or `module:Name` with the user's modules that it imports, none of which is run.

    Comments, layout, and classes and functions that it never mentions do not count. None where there is no such code.
    """
    source, _, attribute = name.rpartition(":")
    if not source:
        return None
    files = [Path(source)] if source.endswith(".py") else _files_of(source, [*sys.path, ""])[-1:]
    if not files or not files[0].is_file():
        return None
    hasher, seen = hashlib.blake2b(digest_size=8), {files[0].resolve()}
    roots = [*sys.path, ""]
    for path in files:  # grows with the imports
        try:
            body = ast.parse(path.read_bytes()).body
        except (SyntaxError, ValueError):  # importing it will say so
            body = []
        for statement in _needed(body, attribute) if path is files[0] else body:
            hasher.update(ast.unparse(statement).encode())
            roots += _added_to_path(statement, path.parent)
            for found in _imported(statement, path.parent, roots):
                if found.resolve() not in seen:
                    seen.add(found.resolve())
                    files.append(found)
    return hasher.hexdigest()


def _needed(body: list[ast.stmt], name: str) -> list[ast.stmt]:
    """Without the plain definitions that nothing else leads to. A decorator may register one, so that one stays."""
    spare = [node for node in body if isinstance(node, ast.ClassDef | ast.FunctionDef) and not node.decorator_list]
    while True:
        needed = [node for node in body if node not in spare]
        names = {name} | {part.id for node in needed for part in ast.walk(node) if isinstance(part, ast.Name)}
        if not any(node.name in names for node in spare):
            return needed
        spare = [node for node in spare if node.name not in names]


def _added_to_path(statement: ast.stmt, folder: Path) -> list[str]:
    """All folders that a line such as `sys.path.append(HERE / "lib")` may mean."""
    if "sys.path" not in ast.unparse(statement):
        return []
    words = [str(node.value) for node in ast.walk(statement) if isinstance(node, ast.Constant)]
    return [str(base / word) for word in (*words, "") for base in (Path(), folder, folder / "..")]


def _imported(statement: ast.stmt, folder: Path, search: list[str]) -> list[Path]:
    """The files that a statement imports, less Python's, distgan's and those of other installed packages."""
    files = []
    for node in ast.walk(statement):
        if isinstance(node, ast.Import | ast.ImportFrom):
            package, level = getattr(node, "module", None), getattr(node, "level", 0)
            roots = [str(folder.joinpath(*[".."] * (level - 1)))] if level else [*search, str(folder)]
            for alias in node.names:
                module = ".".join(filter(None, (package, alias.name)))
                if level or module.partition(".")[0] not in {*sys.stdlib_module_names, "distgan"}:
                    files += _files_of(module, roots)
    return [path for path in files if _installed_as(path) in (None, _installed_as(folder))]


def _installed_as(path: Path) -> str | None:
    return next((inner for outer, inner in itertools.pairwise(path.parts) if outer in LIBRARY_FOLDERS), None)


def _files_of(module: str, roots: list[str]) -> list[Path]:
    """The source of each package on the way to a module, and its own."""
    files = []
    for part in module.split("."):
        spec = importlib.machinery.PathFinder.find_spec(part, roots)
        if spec is None:
            break
        if spec.origin and spec.origin.endswith(".py"):
            files.append(Path(spec.origin))
        roots = list(spec.submodule_search_locations or ())
    return files
