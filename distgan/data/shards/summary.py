"""What a set holds, in the lines that `pack` and `inspect` print."""

from collections.abc import Sequence

from distgan.conditions import kind_of
from distgan.data.shards.manifest import Manifest
from distgan.data.sources.items import Source, some

_LISTED, _LISTED_WHOLE = 20, 50


def account(manifest: Manifest, source: Source, out: object, remarks: Sequence[str]) -> str:
    """What `pack` understood. `remarks` are on what it did to the images."""
    spec, kind = manifest.spec, kind_of(manifest.spec.condition)
    left_out = [*source.left_out, *manifest.left_out[:_LISTED]]
    if source.strays:
        left_out.append(f"Images beside the class folders: {some(source.strays)}.")
    if len(manifest.left_out) > _LISTED:
        left_out.append(f"{len(manifest.left_out) - _LISTED:,} more damaged files, which manifest.json lists.")
    lines = [
        f"{out}: {manifest.count:,} {'grey' if spec.channels == 1 else 'colour'} images of {spec.size}x{spec.size} in "
        f"{len(manifest.shards):,} shard(s), "
        + (f"with {kind} ({some(kind.names)})." if kind.conditional else "unlabelled."),
        f"split      {source.split or 'none'}",
        *spec_lines(manifest),
        *(f"left out   {sentence}" for sentence in left_out or ["nothing"]),
        *(f"pixels     {sentence}" for sentence in remarks),
    ]
    return "\n".join(lines)


def spec_lines(manifest: Manifest) -> list[str]:
    bounds, bands = manifest.spec.intensity_range, manifest.spec.bands
    return [
        *([f"range      {bounds[0]:g} to {bounds[1]:g}"] if bounds else []),
        *([f"bands      {some(bands)}"] if bands else []),
        *_condition_lines(manifest),
    ]


def _condition_lines(manifest: Manifest) -> list[str]:
    condition, counts = manifest.spec.condition, manifest.class_counts
    kind = kind_of(condition)
    if not kind.conditional:
        return ["condition  none"]
    if not kind.countable:
        parts = zip(condition.names[:_LISTED], condition.mean, condition.std, strict=False)
        return [f"condition  a vector of {len(condition.names):,}", *(f"  {n}: {m:g} ± {s:g}" for n, m, s in parts)]
    listed = range(len(counts))
    if len(counts) > _LISTED_WHOLE:
        by_count = sorted(listed, key=lambda number: -counts[number])
        listed = by_count[: _LISTED // 2] + by_count[-_LISTED // 2 :]  # type: ignore[assignment]
    lines = [
        f"{kind.plural:10} {len(counts):,}" + (", the largest and the smallest:" if len(listed) < len(counts) else "")
    ]
    lines += [f"  {number:>5}  {counts[number]:>9,}  {condition.names[number]}" for number in listed]
    filled = [count for count in counts if count] or [1]
    ratio = max(filled) / min(filled)
    hint = "; data.balanced=true draws all classes equally often" if ratio >= 3 and kind.has_classes else ""
    lines.append(f"imbalance  {ratio:.1f} to 1, from {min(filled):,} to {max(filled):,} images{hint}")
    if empty := [name for name, count in zip(condition.names, counts, strict=True) if not count]:
        lines.append(f"empty      {some(empty, 10)}")
    return lines
