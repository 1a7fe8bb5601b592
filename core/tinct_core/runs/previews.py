"""Lists a run's preview pictures, and makes thumbnails of them."""

import io
import os
import re
from pathlib import Path

from tinct_core.data.pictures import BadPicture, decode_small
from tinct_core.runs.run import Report, Run
from tinct_core.system.errors import NotFound

NAME = re.compile(r"step-(\d+)-(\d+)\.png")
SHEET_NAME = re.compile(r"strength-(\d+)-(\d+)-(-?[\d.]+)\.png")
THUMBNAIL_SIDE = 384


def previews_by_step(run: Run) -> dict[int, dict[int, str]]:
    """Returns the previews' artifact paths, by step and then by the prompt's index."""
    previews: dict[int, dict[int, str]] = {}
    for name in _names(run):
        if match := NAME.fullmatch(name):
            previews.setdefault(int(match[1]), {})[int(match[2])] = f"{run.samples.name}/{name}"
    return dict(sorted(previews.items()))


def sheet_file(run: Run, step: int, strength: float, index: int) -> Path:
    """Returns where the picture of prompt `index` lies, as the step's checkpoint draws it at this strength."""
    return run.samples / f"strength-{step:06d}-{index:02d}-{strength:z.2f}.png"


def sheet_of(run: Run, step: int) -> dict[str, dict[int, str]]:
    """Returns the artifact paths of a step's pictures by strength and prompt. The previews are those at 0 and 1."""
    sheet: dict[float, dict[int, str]] = {}
    for match in filter(None, map(SHEET_NAME.fullmatch, _names(run))):
        if int(match[1]) == step:
            sheet.setdefault(float(match[3]), {})[int(match[2])] = f"{run.samples.name}/{match[0]}"
    if prompts := {index for paths in sheet.values() for index in paths}:
        previews = previews_by_step(run)
        method = run.written_job().method
        # A run that starts from a LoRA has no previews of the base, and a full fine-tune none with changed prompts.
        lacks_base = method.start_from or (method.is_full and run.read_or_default(Report).earlier_scores)
        for strength, at in ((1, step),) if lacks_base else ((0, 0), (1, step)):
            sheet.setdefault(
                strength, {index: path for index, path in previews.get(at, {}).items() if index in prompts}
            )
    return {f"{strength:g}": dict(sorted(paths.items())) for strength, paths in sorted(sheet.items())}


def _names(run: Run) -> list[str]:
    return os.listdir(run.samples) if run.samples.is_dir() else []  # noqa: PTH208 (names are all it needs)


def thumbnail(file: Path) -> bytes:
    """Returns a small JPEG of the picture, since a page may show hundreds. Raises NotFound if it cannot be decoded."""
    try:
        small = decode_small(file, THUMBNAIL_SIDE)
    except BadPicture as error:
        raise NotFound(f"{file.name} {error}") from None
    small.save(jpeg := io.BytesIO(), "JPEG", quality=88)
    return jpeg.getvalue()
