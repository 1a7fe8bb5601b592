"""From a job as the user wrote it to everything that training needs, or a refusal."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from tinct_core.data.archive import unpack
from tinct_core.data.listing import Listing, list_folder
from tinct_core.data.scan import Picture, scan
from tinct_core.datasets import Datasets
from tinct_core.errors import NotFound, Refusal
from tinct_core.files import atomic_folder, locked, sha256
from tinct_core.job import DATASET_PREFIX, Job
from tinct_core.manifest import Manifest, Skipped
from tinct_core.models import inspect_base
from tinct_core.recipe import check_options, settle, warnings_about
from tinct_core.settings import Settings


class CheckedImage(BaseModel):
    file: str
    caption: str
    repeats: int
    width: int
    height: int
    preview: str | None = None


class Check(BaseModel):
    """What `tinct check` and `POST /jobs/check` answer."""

    family: str
    steps: int
    strategy: str
    world_size: int
    images: list[CheckedImage]
    class_images: list[CheckedImage]
    class_images_to_generate: int
    skipped: list[Skipped]
    warnings: list[str]
    job: Job


@dataclass(frozen=True)
class Plan:
    job: Job
    manifest: Manifest
    paths: dict[str, Path]
    """Where each picture was read, by its hash."""
    warnings: list[str]

    def check(self) -> Check:
        def images(pictures: list[Picture]) -> list[CheckedImage]:
            return [
                CheckedImage(file=each.file, caption=each.caption, repeats=each.repeats, **each.bucket._asdict())
                for each in pictures
            ]

        return Check(
            family=self.manifest.base.family,
            steps=self.manifest.steps(self.job),
            strategy=self.job.hardware.chosen_strategy,
            world_size=self.job.hardware.world_size,
            images=images(self.manifest.pictures),
            class_images=images(self.manifest.class_pictures),
            class_images_to_generate=self.manifest.class_pictures_to_draw(self.job),
            skipped=self.manifest.skipped,
            warnings=self.warnings,
            job=self.job,
        )


@dataclass(frozen=True)
class Access:
    """What a job may read: anything for a job run by its author, little for one sent to a server."""

    settings: Settings
    submitted: bool

    def check_model(self, field: str, location: str | None) -> None:
        if location and Path(location).is_absolute():
            self._check(field, [Path(location)], [self.settings.home / "models", self.settings.home / "runs"])

    def list_data(self, field: str, location: str) -> Listing:
        if location.startswith(DATASET_PREFIX):
            try:
                return list_folder(field, Datasets(self.settings).files(location.removeprefix(DATASET_PREFIX)))
            except NotFound as error:
                raise Refusal.of(field, f"{error}; upload it first") from None
        path = Path(location)
        if not path.is_absolute():
            raise Refusal.of(field, f"{location} is neither dataset:ID nor an absolute path on the server")
        self._check(field, [path])
        if path.is_file() and path.suffix.lower() == ".zip":
            return list_folder(field, self._unpacked(field, path))
        if not path.is_dir():
            raise Refusal.of(field, f"{location} is not a folder or a .zip; check the path")
        listing = list_folder(field, path)
        self._check(field, listing.used_files)  # A link may lead out of an allowed folder.
        return listing

    def _check(self, field: str, paths: Iterable[Path], also: Iterable[Path] = ()) -> None:
        roots = [*self.settings.allowed_paths, *also]
        for path in paths if self.submitted else ():
            target = path.resolve()
            if not any(target.is_relative_to(root) for root in roots):
                raise Refusal.of(field, f"{path} leads outside the server's TINCT_ALLOWED_PATHS; add its folder there")

    def _unpacked(self, field: str, archive: Path) -> Path:
        cache = self.settings.folder("cache")
        folder = cache / "archives" / sha256(archive)
        with locked(cache / ".archives.lock", wait=True):
            if not folder.exists():
                with atomic_folder(folder, scratch=folder.parent) as partial:
                    unpack(field, archive, partial)
        return folder


def make_plan(request: Job, access: Access) -> Plan:
    for key in ("base", "parts", "vae"):
        access.check_model(f"model.{key}", getattr(request.model, key))
    base, warnings = inspect_base(request.model)
    check_options(request, base)
    manifest = Manifest(base=base, pictures=[], class_pictures=[], skipped=[])
    paths: dict[str, Path] = {}

    def read(field: str, location: str, prompt: str | None) -> list[Picture]:
        listing = access.list_data(f"{field}.path", location)
        found = scan(field, listing, prompt, request.train.resolution or base.resolution)
        manifest.skipped += [Skipped(file=listing.name(path), reason=why) for path, why in listing.skipped.items()]
        paths.update({picture.sha256: path for path, picture in found.items()})
        return list(found.values())

    for index, source in enumerate(request.data):
        pictures = read(f"data[{index}]", source.path, source.prompt)
        if not pictures:
            raise Refusal.of(f"data[{index}].path", f"{source.path} holds no pictures; check the path")
        shared = {"repeats": 1 if source.repeats == "auto" else source.repeats, "flip": source.flip}
        manifest.pictures += [picture.model_copy(update=shared) for picture in pictures]
    if request.prior and request.prior.path:
        manifest.class_pictures = read("prior", request.prior.path, request.prior.prompt)

    job = settle(request, manifest)
    return Plan(job, manifest, paths, [*warnings, *warnings_about(job, manifest)])
