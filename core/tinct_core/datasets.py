"""Uploaded data sets: a folder each under the home."""

import re
import secrets
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import IO

from pydantic import BaseModel

from tinct_core.data.archive import store_file, unpack
from tinct_core.data.captions import read_captions
from tinct_core.data.listing import Listing, list_folder
from tinct_core.data.records import Skipped
from tinct_core.errors import NotFound, Problem, Refusal, refuse_if_any
from tinct_core.files import atomic_folder, remove_folder, write_text
from tinct_core.settings import Settings

ID = re.compile(r"[0-9a-f]{16}")


class Dataset(BaseModel):
    format: int = 1
    id: str
    name: str
    created: datetime
    pictures: int


class Captioned(BaseModel):
    file: str
    caption: str | None


class DatasetContents(Dataset):
    images: list[Captioned]
    skipped: list[Skipped]


class Datasets:
    def __init__(self, settings: Settings) -> None:
        self.root = settings.folder("datasets")

    def create(self, uploads: Sequence[tuple[str, IO[bytes]]], name: str = "") -> Dataset:
        """Stores named pictures and captions, or one zip of them."""
        id = secrets.token_hex(8)
        zips = [content for file, content in uploads if file.lower().endswith(".zip")]
        if zips and len(uploads) > 1:
            raise Refusal.of("files", "send a zip alone, or pictures and captions without one")
        with atomic_folder(self.root / id, scratch=self.root) as folder:
            files = folder / "files"
            files.mkdir()
            if zips:
                unpack("files", zips[0], files)
            else:
                for file, content in uploads:
                    store_file("files", file, content, files)
            listing = _listing(files)
            if not listing.pictures:
                raise Refusal.of("files", "no pictures were sent; add JPEG, PNG, WebP or HEIC files")
            refuse_if_any(read_captions("files", listing).problems)
            dataset = Dataset(id=id, name=name or id, created=datetime.now(UTC), pictures=len(listing.pictures))
            write_text(folder / "dataset.json", dataset.model_dump_json())
        return dataset

    def all(self) -> list[Dataset]:
        found = [self._summary(path.name) for path in self.root.iterdir() if ID.fullmatch(path.name)]
        return sorted(found, key=lambda dataset: dataset.created, reverse=True)

    def files(self, id: str) -> Path:
        if not (ID.fullmatch(id) and (self.root / id).is_dir()):
            raise NotFound(f"there is no data set {id}")
        return self.root / id / "files"

    def read(self, id: str) -> DatasetContents:
        listing = _listing(self.files(id))
        captions = read_captions("files", listing)
        images = [
            Captioned(file=listing.name(path), caption=captions.by_picture.get(path) or None)
            for path in listing.pictures
        ]
        unused = sorted((listing.skipped | captions.unused).items())
        skipped = [Skipped(file=listing.name(path), reason=reason) for path, reason in unused]
        return DatasetContents(**dict(self._summary(id)), images=images, skipped=skipped)

    def set_captions(self, id: str, captions: Mapping[str, str]) -> None:
        listing = _listing(self.files(id))
        paths = {listing.name(path): path for path in listing.pictures}
        refuse_if_any(Problem(file, "is not a picture of this data set") for file in captions if file not in paths)
        for file, caption in captions.items():
            # photo.jpg.txt outranks photo.txt, which photo.png may share.
            picture = paths[file]
            write_text(picture.with_name(f"{picture.name}.txt"), caption)

    def delete(self, id: str) -> None:
        remove_folder(self.files(id).parent, scratch=self.root)

    def _summary(self, id: str) -> Dataset:
        return Dataset.model_validate_json((self.root / id / "dataset.json").read_bytes())


def _listing(files: Path) -> Listing:
    """An upload may hold nothing but kohya's regularisation folder."""
    listing = list_folder("files", files)
    return listing if listing.pictures else list_folder("files", files, class_pictures=True)
