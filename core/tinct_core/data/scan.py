"""Reads every picture, caption and mask of one data source, so that a bad one is found before training."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tinct_core.config.job import Data, Train
from tinct_core.config.values import sides
from tinct_core.data import kohya
from tinct_core.data.buckets import choose_bucket, too_small
from tinct_core.data.caption_syntax import PLACEHOLDER, plain_caption
from tinct_core.data.captions import NOT_UNICODE, Captions, read_captions
from tinct_core.data.folders import FolderRules
from tinct_core.data.listing import ORPHAN, Listing
from tinct_core.data.masks import is_labelled_mask
from tinct_core.data.picture_info import PictureInfo, inspect_pictures
from tinct_core.data.pictures import BadPicture
from tinct_core.data.records import ALPHA, Finding, Picture, ScanResult, Skipped
from tinct_core.system.errors import Problem, Refusal, refuse_if_any

MASK_ASPECT_TOLERANCE = 0.02


@dataclass
class Scanner:
    """Scans one data source, whose files have been listed."""

    field: str
    """The name of the source's table in the job, such as `data[0]` or `prior`."""
    source: Data
    listing: Listing

    def scan(self, train: Train, index: int | None, cache: Path) -> ScanResult:
        """Returns the source's pictures with their captions and buckets, or refuses with every problem found.

        `index` is that of its `[[data]]` table, or None for the class pictures.
        """
        source, listing = self.source, self.listing
        captions = self._captions()
        masks = listing.masks if source.mask == "files" else {}
        infos = inspect_pictures([*listing.pictures, *masks.values()], (listing.root, index is None), cache)
        readable = {path: info for path, info in infos.items() if isinstance(info, PictureInfo)}
        rules = FolderRules(source, listing)
        uses = rules.uses(captions.by_picture)
        raw_captions = {path: use.caption for path, use in uses.items()}
        texts = {path: plain_caption(caption) for path, caption in raw_captions.items()}
        broken = (self._problem(path, str(info)) for path, info in infos.items() if isinstance(info, BadPicture))
        # An unreadable table would leave every picture without a caption, and bury the cause.
        unreadable_table = captions.problems and listing.tables
        missing = (path for path in listing.pictures if path in readable and not texts[path] and not unreadable_table)
        refuse_if_any(
            [
                *captions.problems,
                *broken,
                *(self._no_caption(path, captions) for path in missing),
                *self._unfilled_placeholders(raw_captions),
                *self._too_small(readable),
                *self._mask_problems(masks, readable),
            ]
        )

        unused = {mask: f"a mask, but mask is {source.mask!r}" for mask in listing.masks.values() if not masks}
        skipped = dict(sorted((listing.skipped | captions.unused | unused).items()))
        resolutions = sides(source.resolution or train.resolution)
        scanned = ScanResult(
            resolution=max(resolutions),
            uses={listing.name(path): use for path, use in uses.items()},
            paths={info.sha256: path for path, info in readable.items()},
            perceptual_hashes={info.sha256: info.look for info in readable.values()},
            findings=[
                *self._caption_findings(captions, texts),
                *self._folder_findings(rules),
                *self._subject_findings(rules),
            ],
            skipped={path: Skipped(file=listing.name(path), reason=reason) for path, reason in skipped.items()},
            used=set(listing.used_files).difference(skipped),
        )
        for path, caption in texts.items():
            info = readable[path]
            from_alpha = ALPHA if source.mask == "alpha" and info.has_alpha else None
            # A small picture may get one bucket for several resolutions. It is then listed once, with more repeats.
            buckets = Counter(
                choose_bucket(info.size, side, square=not train.buckets, upscale=source.upscale) for side in resolutions
            )
            scanned.pictures += [
                Picture(
                    file=listing.name(path),
                    sha256=info.sha256,
                    caption=caption,
                    markup=raw_captions[path] if raw_captions[path] != caption else None,
                    concept=uses[path].concept,
                    original=info.size,
                    bucket=bucket,
                    source=index,
                    repeats=uses[path].repeats * times,
                    flip=source.flip,
                    random_crop=source.crop == "random",
                    background=source.background,
                    mask=readable[masks[path]].sha256 if path in masks else from_alpha,
                )
                for bucket, times in buckets.items()
            ]
        return scanned

    def _captions(self) -> Captions:
        source, listing = self.source, self.listing
        if not source.own_captions:
            files = [*listing.tables, *filter(None, listing.pictures.values())]
            return Captions(unused=dict.fromkeys(files, "a caption, but own_captions is false"))
        if source.caption_column and not listing.tables:
            cause = "there is no metadata.jsonl or metadata.csv among the pictures; add one, or remove this"
            raise Refusal.of(f"{self.field}.caption_column", cause)
        return read_captions(f"{self.field}.path", listing, source.caption_column)

    def _unfilled_placeholders(self, captions: dict[Path, str]) -> Iterator[Problem]:
        """Yields a problem for the first caption with a placeholder left in it. One setting mends them all."""
        for path, caption in captions.items():
            if match := PLACEHOLDER.search(caption):
                cause = f"the caption of {self.listing.name(path)} holds {match[0]}, which stands for the trigger"
                if self.field == "prior":
                    yield Problem("prior.path", f"{cause}; class pictures have none, so write the class there")
                else:
                    yield Problem(f"{self.field}.trigger", f"is not set, but {cause}; set it, or edit the captions")
                return

    def _subject_findings(self, rules: FolderRules) -> Iterator[Finding]:
        for concept in rules.concepts:
            if self.source.trigger and not rules.composer.trigger(concept.caption):
                message = f"keeps its own subject, and does not get the trigger {self.source.trigger!r}"
                yield Finding(self.listing.name(Path(concept.folder)), "subject", message)

    def _caption_findings(self, captions: Captions, texts: dict[Path, str]) -> Iterator[Finding]:
        name, source = self.listing.name, self.source
        for path, encoding in captions.guessed.items():
            yield Finding(name(path), "encoding", NOT_UNICODE.format(encoding))
        for path in captions.overridden:
            yield Finding(name(path), "two captions", "has a caption file, which outranks its row")
        has_texts = captions.by_picture or self.listing.tables or ORPHAN in self.listing.skipped.values()
        if source.own_captions and (has_texts or not source.prompt):
            for path, text in texts.items():
                if not captions.by_picture.get(path):
                    yield Finding(name(path), "no caption", f"has no caption of its own, and gets {text!r}")

    def _folder_findings(self, rules: FolderRules) -> Iterator[Finding]:
        """Says how the number in each folder's name was read, since it may or may not be meant as repeats."""
        paths = {path.parent: path for path in self.listing.pictures}.values() if self.source.repeats == "auto" else ()
        for folder in dict.fromkeys(name for path in paths for name in kohya.folders_of(path, self.listing.root)):
            if (concept := kohya.sd_scripts_concept(folder)) and concept.repeats > 1:
                verb = "is" if concept in rules.concepts else "is not"  # A numbered folder inside it outranks it.
                message = f"{verb} read as {concept.repeats} repeats; to have it otherwise, set repeats"
                yield Finding(self.listing.name(Path(folder)), "folder", message)

    def _problem(self, path: Path, cause: str) -> Problem:
        return Problem(f"{self.field}.path", f"{self.listing.name(path)} {cause}")

    def _no_caption(self, path: Path, captions: Captions) -> Problem:
        name, suffix = self.listing.name, self.source.caption_extension or ".txt"
        tables = [f"{table.name} {captions.unused[table]}" for table in self.listing.tables if table in captions.unused]
        own = tables[0] if tables else f"write one in {name(path.with_suffix(suffix))}"
        way_out = f"{own}, or set a prompt" if self.source.own_captions else "set a prompt"
        return Problem(f"{self.field}.prompt", f"{name(path)} has no caption; {way_out}")

    def _too_small(self, infos: dict[Path, PictureInfo]) -> Iterator[Problem]:
        for path in self.listing.pictures:
            if not self.source.upscale and path in infos and (cause := too_small(infos[path].size)):
                yield self._problem(path, cause)

    def _mask_problems(self, masks: dict[Path, Path], infos: dict[Path, PictureInfo]) -> Iterator[Problem]:
        if self.source.mask == "alpha":
            if infos and not any(info.has_alpha for info in infos.values()):
                yield Problem(f"{self.field}.mask", "is alpha, but no picture has transparent pixels; remove it")
            hidden = (path for path, info in infos.items() if info.is_clear)
            yield from (self._problem(path, "is transparent all over, so nothing of it would count") for path in hidden)
        if self.source.mask_path and not masks:
            yield Problem(f"{self.field}.mask_path", "holds no mask named as a picture is, such as a.png for a.jpg")
        for path, mask in masks.items():
            if path in infos and mask in infos:
                (width, height), (mask_width, mask_height) = infos[path].size, infos[mask].size
                if abs(mask_width / mask_height * height / width - 1) > MASK_ASPECT_TOLERANCE:
                    cause = f"is {mask_width}x{mask_height}, another shape than its picture's {width}x{height}"
                    yield self._problem(mask, f"{cause}; make it anew")
                if not (infos[mask].is_grey or self.source.mask_path or is_labelled_mask(mask)):
                    cause = "is named or placed as a mask, but is in colour; rename it or its folder, or set mask_path"
                    yield self._problem(mask, cause)
                if infos[mask].is_black:
                    yield self._problem(mask, "is black all over, so nothing would count; paint the subject white")
