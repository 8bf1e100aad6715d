"""The model card of a snapshot."""

import html
from collections.abc import Sequence

import jinja2
from torch import nn

from distgan.conditions import kind_of
from distgan.config.data import DataSpec
from distgan.config.model import GeneratorSettings
from distgan.snapshots.truncation import picked_truncation

_NAMES_LISTED = 100


def model_card(
    generator: nn.Module,
    settings: GeneratorSettings,
    spec: DataSpec,
    step: int,
    networks: Sequence[str],
    origin: str | None,
    real_rows: bool,
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("distgan.snapshots", "."), trim_blocks=True, keep_trailing_newline=True
    )
    environment.filters["text"] = _as_text
    return environment.get_template("card.md.j2").render(
        settings=settings,
        spec=spec,
        kind=kind_of(spec.condition),
        listed=_NAMES_LISTED,
        step=step,
        networks=networks,
        origin=origin,
        real_rows=real_rows,
        truncation=picked_truncation(generator),
        parameters=sum(parameter.numel() for parameter in generator.parameters()),
    )


def _as_text(name: str) -> str:
    """Character references are inert in both Markdown and HTML."""
    return "".join(f"&#{ord(c)};" if c in "\\`*_[]|~$:@\r\n" else html.escape(c) for c in name)
