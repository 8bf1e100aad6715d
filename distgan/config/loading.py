"""From a preset or a YAML file, and KEY=VALUE overrides, to checked settings and back."""

import difflib
import io
import os
import re
from collections.abc import Iterable, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, get_args, get_origin

import yaml
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from distgan.config.settings import Settings
from distgan.core.errors import UserError
from distgan.runs.folder import RunFolder, read_object

_OPTION = re.compile(r"(generator|discriminator)\.options\.([^.]+)")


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


def setting_fields() -> dict[str, FieldInfo]:
    """Every setting by its dotted key."""
    return {
        f"{section}.{name}": field
        for section, outer in Settings.model_fields.items()
        for name, field in type(outer.default).model_fields.items()
    }


def load_settings(config: str | Path, overrides: Sequence[str] = ()) -> Settings:
    preset, own = _read_config(str(config), Path(), ())
    own.update(_parse_override(override) for override in overrides)
    return _validate(preset | _networks_of(own.get("train.init_from")) | own)


def preset_and_keys(config: str) -> tuple[str | None, set[str]]:
    """The preset that a valid config comes down from, and the settings that the user's own files name."""
    name: str | None = config
    folder = Path()
    while name and (path := folder / Path(name).expanduser()).is_file():
        parent = (_parse_yaml(path.read_bytes(), name) or {}).get("extends")
        name, folder = parent and str(parent), path.parent
    return name, set(map(setting_of, _read_config(config, Path(), ())[1]))


def setting_of(key: str) -> str:
    """`generator.options.scale` is a part of the setting `generator.options`."""
    return ".".join(key.split(".")[:2])


def with_values(settings: Settings, values: dict[str, Any]) -> Settings:
    """A checked copy with some dotted keys changed."""
    return _validate(flatten(settings) | values)


def flatten(settings: Settings) -> dict[str, Any]:
    """Plain values by dotted key."""
    return _dotted(settings.model_dump(mode="json"))


def to_yaml(settings: Settings) -> str:
    return yaml.safe_dump(settings.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def nearest(word: str, known: Iterable[str]) -> str:
    return difflib.get_close_matches(word, list(known), n=1, cutoff=0)[0]


def _read_config(name: str, folder: Path, children: tuple[str, ...]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The values that come from presets, and those from the user's files."""
    path = folder / Path(name).expanduser()
    if path.is_file():
        identity, content = str(path.resolve()), path.read_bytes()
    elif name in preset_names():
        identity, content = name, (resources.files("distgan.configs") / f"{name}.yaml").read_bytes()
    elif RunFolder(path).config.is_file():
        raise UserError(f"'{name}' is a folder. To go on with its run, name {RunFolder(path).config}.")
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
    preset, own = _read_config(str(parent), path.parent, (*children, identity)) if parent else ({}, {})
    return (preset, own | _dotted(tree)) if path.is_file() else (preset | _dotted(tree), own)


def _networks_of(model: object) -> dict[str, Any]:
    """Fine-tuning takes the networks' settings from its source, except plug-ins, which only the user may name."""
    if not isinstance(model, str):
        return {}
    run = RunFolder(model)
    stored = read_object([run.root, *run.snapshot_folders().values()][-1] / "config.json")
    # A run's D lies in its checkpoints, so its snapshots need not describe it.
    values = {
        key: value for key, value in run.last_attempt().get("settings", {}).items() if key.startswith("discriminator.")
    }
    values |= _dotted({name: stored.get(name) for name in ("generator", "discriminator")})
    known = setting_fields()
    return {
        key: value for key, value in values.items() if key in known and not (isinstance(value, str) and ":" in value)
    }


def _dotted(tree: dict[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for section, content in tree.items():
        if isinstance(content, dict):
            values.update({f"{section}.{key}": value for key, value in content.items()})
        elif content is not None or section not in Settings.model_fields:
            values[str(section)] = content
    return values


def _parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not equals:
        raise UserError(f"'{override}' is not a setting. Write KEY=VALUE, such as train.steps=1000.")
    if _OPTION.fullmatch(key):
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


def _validate(values: dict[str, Any]) -> Settings:
    tree: dict[str, dict[str, Any]] = {}
    for key, value in values.items():
        if option := _OPTION.fullmatch(key):
            section = tree.setdefault(option[1], {})
            others = section.get("options", {})
            section["options"] = others | {option[2]: value} if isinstance(others, dict) else others
            continue
        if isinstance(value, bool) and bool not in _types(key):
            raise UserError(f"{key} is no switch, so it cannot be {str(value).lower()}. {_field(key).description}")
        _field(key)
        section_name, name = key.split(".")
        tree.setdefault(section_name, {})[name] = value
    try:
        return Settings.model_validate(tree)
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, e['loc'][:2]))}={e['input']!r}: {e['msg']}" for e in error.errors())
        raise UserError("; ".join(problems) + ".") from None
