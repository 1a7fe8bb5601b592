"""Class pictures for prior preservation: the user's, and as many more as the base must draw."""

import shutil
from pathlib import Path

import torch
from pydantic import BaseModel

from tinct_core.data.buckets import Size
from tinct_core.data.scan import Picture
from tinct_core.engine.cache import TextCache, entry
from tinct_core.engine.hardware import Device, release_memory
from tinct_core.engine.loading import ModelFiles
from tinct_core.engine.progress import Reporter
from tinct_core.engine.sampling import draw
from tinct_core.files import atomic_file, sha256
from tinct_core.runs import Run

# Not `samples.steps`: that may change on resume, and class pictures are part of what is learned.
DENOISING_STEPS = 25


class Drawn(BaseModel):
    """The class pictures that the base drew for a run. Kept in it, so that a resume on other hardware has them."""

    pictures: list[Picture] = []


def class_pictures(
    run: Run, cache: Path, model: ModelFiles, text: TextCache, device: Device, reporter: Reporter
) -> list[Picture]:
    prior, count, drawn = run.job.prior, run.manifest.class_pictures_to_draw(run.job), run.read(Drawn)
    if prior and count and not drawn.pictures:
        side = run.job.train.resolution
        key = (text.key, model.fingerprint([model.base.entry.denoiser, "vae", "scheduler"]), prior.prompt, side)
        paths = [entry(cache / "class", ".png", *key, seed) for seed in range(count)]
        if missing := {seed: path for seed, path in enumerate(paths) if not path.exists()}:
            _draw(missing, prior.prompt, side, model, text, device, reporter)
            release_memory()
        for seed, path in enumerate(paths):
            size, file = Size(side, side), f"generated class picture {seed}"
            picture = Picture(file=file, sha256=sha256(path), caption=prior.prompt, original=size, bucket=size)
            with atomic_file(run.picture_file(picture)) as copy:
                shutil.copyfile(path, copy)
            drawn.pictures.append(picture)
        run.write(drawn)
    return [*run.manifest.class_pictures, *drawn.pictures]


def _draw(
    paths: dict[int, Path],
    prompt: str,
    side: int,
    model: ModelFiles,
    text: TextCache,
    device: Device,
    reporter: Reporter,
) -> None:
    text.fill([prompt, ""], reporter)
    encoded, guidance = text.get([prompt, ""]), model.base.entry.guidance
    family = model.load({model.base.entry.denoiser: device.dtype, "vae": torch.float32}, device.place)
    for seed, path in reporter.each("drawing class pictures", paths.items()):
        picture = draw(family, encoded, device, size=side, steps=DENOISING_STEPS, guidance=guidance, seed=seed)
        with atomic_file(path) as partial:
            picture.save(partial, "PNG")
