"""Reading every picture and caption of one data source, so that a bad one is found before training."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pydantic import BaseModel

from tinct_core.data.buckets import Crop, Size, centre_crop, nearest_bucket
from tinct_core.data.listing import BadCaption, Listing, read_caption
from tinct_core.data.pictures import BadPicture, decode
from tinct_core.errors import Problem, refuse_if_any
from tinct_core.files import sha256

DECODERS = 4  # Each may hold a few gigabytes.


class Picture(BaseModel):
    file: str
    sha256: str
    caption: str
    original: Size
    bucket: Size
    repeats: int = 1
    flip: bool = False

    def crop(self, *, flipped: bool = False) -> Crop:
        return centre_crop(self.original, self.bucket, flipped=flipped)


def scan(field: str, listing: Listing, prompt: str | None, resolution: int) -> dict[Path, Picture]:
    """The source's pictures by path. `field` names its table in the job."""

    def read(path: Path) -> Picture | Problem:
        name, caption_file = listing.name(path), listing.pictures[path]
        try:
            original = Size(*decode(path).size)
            caption = read_caption(caption_file) or prompt
        except BadPicture as error:
            return Problem(f"{field}.path", f"{name} {error}")
        except BadCaption as error:
            return Problem(f"{field}.path", f"{listing.name(caption_file or path)} {error}")
        if caption is None:
            way_out = f"write one in {listing.name(path.with_suffix('.txt'))}, or set a prompt"
            return Problem(f"{field}.prompt", f"{name} has no caption; {way_out}")
        bucket = nearest_bucket(original, resolution)
        return Picture(file=name, sha256=sha256(path), caption=caption, original=original, bucket=bucket)

    with ThreadPoolExecutor(DECODERS) as pool:
        results = dict(zip(listing.pictures, pool.map(read, listing.pictures), strict=True))
    refuse_if_any(result for result in results.values() if isinstance(result, Problem))
    return {path: result for path, result in results.items() if isinstance(result, Picture)}
