"""Writes settings.md from the settings' types."""

import json
from pathlib import Path
from typing import Literal, get_args, get_origin

from distgan.config.loading import flatten, setting_fields
from distgan.config.settings import Settings

INTRODUCTION = """# Settings

Set these in a YAML file, or as `KEY=VALUE` after the config. A list is `a,b` or `[a, b]`, and `null` restores a default
that depends on the data or the device. Presets replace many of the defaults.
`make docs` writes this page from the types.

A setting that cannot act, such as `generator.depth` with `resnet` or `eval.count` without `eval.every`, is refused on
the command line. In a file, which may serve other runs too, it gets a warning. So does one that would act on other data
or in a longer run, such as `data.skip_damaged` with packed shards. Each message says what the setting needs.
"""


def choices(annotation: object) -> list[object]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in choices(part)]


def render() -> str:
    lines, defaults, section = [INTRODUCTION.rstrip()], flatten(Settings()), None
    for key, field in setting_fields().items():
        if section != (section := key.partition(".")[0]):
            lines += ["", f"## {section}", "", "| Key | Default | Meaning |", "|---|---|---|"]
        values = ", ".join(f"`{choice}`" for choice in choices(field.annotation))
        meaning = " ".join(str(field.description).split()).replace("|", "\\|") + (values and f" Values: {values}.")
        lines.append(f"| `{key}` | `{json.dumps(defaults[key])}` | {meaning} |".replace('"', ""))
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(render(), encoding="utf-8")
