"""From a preset or a YAML file, and KEY=VALUE overrides, to checked settings and back."""

import difflib
import functools
import io
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any, get_args, get_origin

import yaml
from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from distgan.config.settings import Settings
from distgan.core.errors import UserError

AUTO = "auto"

Overrides = Sequence[str] | Mapping[str, Any]
"""KEY=VALUE words, or Python values by dotted key."""


@dataclass(frozen=True)
class Origin:
    """What the user chose, as against what a preset or a default of this release filled in."""

    preset: str | None
    given: frozenset[str]
    typed: frozenset[str]
    """Those of `given` that are overrides."""

    def goes_by_time(self, settings: Settings) -> bool:
        """Steps that the user set go before minutes, unless only the minutes are on the command line."""
        steps_win = "train.steps" in (self.typed if "train.minutes" in self.typed else self.given)
        return bool(settings.train.minutes) and not steps_win


@dataclass(frozen=True)
class ConfigFile:
    """With all that it extends: the preset at its root, that one's values, and those of the user's files."""

    preset: str | None
    inherited: dict[str, Any]
    own: dict[str, Any]


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, which PyYAML would drop in silence, and reads 1e-4 as a number."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise yaml.YAMLError(f"it has '{repeated[0]}' twice. Join the two.")
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?[0-9]+\.?[0-9]*[eE][-+]?[0-9]+$"), None)


def preset_names() -> list[str]:
    files = resources.files("distgan.configs").iterdir()
    return sorted(file.name.removesuffix(".yaml") for file in files if file.name.endswith(".yaml"))


@functools.cache
def setting_fields() -> dict[str, FieldInfo]:
    """Every setting by its dotted key."""
    return {
        f"{section}.{name}": field
        for section, outer in Settings.model_fields.items()
        for name, field in type(outer.default).model_fields.items()
    }


def load_settings(config: str | Path, overrides: Overrides = ()) -> Settings:
    """From these alone. `runs.resuming.load_for_run` also looks into the folders that they name."""
    file = read_config(str(config))
    return validate(file.inherited | file.own | parse_overrides(overrides))


def parse_overrides(overrides: Overrides) -> dict[str, Any]:
    if not isinstance(overrides, Mapping):
        return dict(map(_parse_override, overrides))
    return {key: _plain(key, value) for key, value in dotted(overrides).items()}


def setting_of(key: str) -> str:
    """`generator.options.scale` is a part of the setting `generator.options`."""
    return ".".join(key.split(".")[:2])


def with_values(settings: Settings, values: dict[str, Any]) -> Settings:
    """A checked copy with some dotted keys changed."""
    return validate(flatten(settings) | values)


def flatten(settings: Settings) -> dict[str, Any]:
    """Plain values by dotted key."""
    return dotted(settings.model_dump(mode="json"))


def to_yaml(settings: Settings) -> str:
    return yaml.safe_dump(settings.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def nearest(word: str, known: Iterable[str]) -> str:
    return difflib.get_close_matches(word, list(known), n=1, cutoff=0)[0]


def read_config(name: str, folder: Path = Path(), children: tuple[str, ...] = ()) -> ConfigFile:
    path = folder / Path(name).expanduser()
    if path.is_file():
        identity, content = str(path.resolve()), path.read_bytes()
    elif name in preset_names():
        identity, content = name, (resources.files("distgan.configs") / f"{name}.yaml").read_bytes()
    elif name.partition("=")[0] in setting_fields():
        raise UserError(f"A YAML file or a preset, such as tiny, must come before '{name}'.")
    else:
        raise UserError(
            f"'{name}' is neither a YAML file nor a preset. Did you mean '{nearest(name, preset_names())}'? "
            f"The presets are {', '.join(preset_names())}."
        )
    if identity in children:
        raise UserError(f"'{name}' extends itself. Remove one `extends` from the circle.")
    tree = _parse_yaml(content, name) or {}
    if not isinstance(tree, dict):
        raise UserError(f"'{name}' must hold sections of settings, such as `train: {{steps: 1000}}`.")
    parent = tree.pop("extends", None)
    base = read_config(str(parent), path.parent, (*children, identity)) if parent else ConfigFile(None, {}, {})
    if path.is_file():
        return ConfigFile(base.preset, base.inherited, base.own | dotted(tree))
    return ConfigFile(name, base.inherited | dotted(tree), base.own)


def dotted(tree: Mapping[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for section, content in tree.items():
        if isinstance(content, dict):
            values.update({f"{section}.{key}": value for key, value in content.items()})
        elif content is not None or section not in Settings.model_fields:
            values[str(section)] = content
    return values


def _plain(key: str, value: Any) -> Any:
    """As a YAML file could hold it: a path is text, and NumPy's numbers are Python's."""
    try:
        return to_jsonable_python(value, fallback=lambda other: other.tolist())
    except (AttributeError, ValueError):
        raise UserError(f"{key} is a {type(value).__name__}. Settings take numbers, text, lists and dicts.") from None


def _parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not equals:
        raise UserError(f"'{override}' is not a setting. Write KEY=VALUE, such as train.steps=1000.")
    if _is_entry(key):
        return key, _parse_yaml(text, override)
    types = _types(key)
    if not text and str in types:
        raise UserError(f"'{override}' has no value. Is a shell variable unset? To set nothing, write {key}=null.")
    if any(get_origin(option) is tuple for option in types) and text != "null":
        return key, _parse_yaml(text if text.startswith("[") else f"[{text}]", override)
    if str in types and get_origin(types[0]) is not dict and text != "null":
        return key, text  # a path such as 2024 or `a: b #1` stays text
    return key, _parse_yaml(text, override)


def _parse_yaml(content: str | bytes, origin: str) -> Any:
    try:
        # From a stream, since the error for a text quotes its line, which may hold a signed URL.
        return yaml.load(io.BytesIO(os.fsencode(content)), _Loader)
    except RecursionError:
        raise UserError(f"'{origin[:200]}' is nested too deeply to be settings.") from None
    except yaml.YAMLError as error:
        raise UserError(f"'{origin}' is not valid YAML: {error}") from None


def _field(key: str) -> FieldInfo:
    fields = setting_fields()
    if key not in fields:
        same_name = [known for known in fields if known.rpartition(".")[2] == key.rpartition(".")[2]]
        raise UserError(f"There is no setting '{key}'. Did you mean '{nearest(key, same_name or fields)}'?")
    return fields[key]


def _types(key: str) -> tuple[Any, ...]:
    annotation = _field(key).annotation
    return annotation, *get_args(annotation)


def _is_entry(key: str) -> bool:
    """Of a setting that is a dict, as `generator.options.scale` is."""
    field = setting_fields().get(setting_of(key))
    return key.count(".") == 2 and field is not None and get_origin(field.annotation) is dict


def validate(values: dict[str, Any]) -> Settings:
    tree: dict[str, dict[str, Any]] = {}
    for key, value in values.items():
        if not _is_entry(key) and bool not in _types(key) and isinstance(value, bool):
            raise UserError(f"{key} is no switch, so it cannot be {str(value).lower()}. {_field(key).description}")
        section, name, *entry = key.split(".")
        if entry:
            others = tree.get(section, {}).get(name, {})
            value = others | {entry[0]: value} if isinstance(others, dict) else others
        tree.setdefault(section, {})[name] = value
    try:
        return Settings.model_validate(tree)
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, e['loc'][:2]))}={e['input']!r}: {e['msg']}" for e in error.errors())
        raise UserError("; ".join(problems) + ".") from None
