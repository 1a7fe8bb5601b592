"""Holds a data set's pictures and captions in memory, in step with the edits of every process."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tinct_core.data.archive import UNSTORABLE
from tinct_core.data.caption_tables import BadText, as_caption
from tinct_core.data.captions import Captions, read_captions
from tinct_core.data.file_names import fold_path
from tinct_core.data.listing import ORPHAN, Listing, list_folder
from tinct_core.data.records import Skipped
from tinct_core.system.errors import Problem, Refusal, refuse_if_any
from tinct_core.uploads.datasets.cover import cover_of
from tinct_core.uploads.datasets.journal import Edit, Generated, Journal
from tinct_core.uploads.datasets.records import Author


@dataclass(frozen=True)
class PictureEntry:
    """One picture of a data set, with its caption."""

    file: str
    path: Path
    fingerprint: str
    """A hash of its name, size and time, which differs for another picture that later takes the name."""
    has_mask: bool
    caption: str = ""
    guessed_encoding: str | None = None
    recipe: str | None = None
    """The `Captioning.recipe` that wrote the caption, as long as the caption is as the model wrote it."""

    @property
    def author(self) -> Author:
        return "none" if not self.caption else "model" if self.recipe else "person"


def list_files(files: Path) -> Listing:
    """Lists a data set's files. If it holds nothing but kohya's regularisation folder, those are its pictures."""
    listing = list_folder("files", files)
    return listing if listing.pictures else list_folder("files", files, class_pictures=True)


def clean_caption(field: str, text: str) -> str:
    """Returns a user's text as a caption on one line, or refuses it."""
    if UNSTORABLE.search(text):
        raise Refusal.of(field, "holds a NUL or half of a surrogate pair, which is not text; remove it")
    try:
        return as_caption(text)
    except BadText as error:
        raise Refusal.of(field, f"the caption {error}") from None


class DatasetIndex:
    """The pictures and captions of one data set. Use it under the data set's lock, after `refresh`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.journal = Journal(folder)
        self.entries: dict[str, PictureEntry] = {}
        """By name. Listing the folder again replaces this dictionary, and `listing`."""
        self.listing = Listing(folder / "files")
        self.cover = ""
        self.problems: list[Problem] = []
        """The caption files that could not be read when the folder was last listed."""
        self.undone: set[str] = set()
        """The keys of the steps that were undone."""
        self._is_current = False
        self._recipes: dict[str, dict[str, str]] = {}
        """By file, the recipe of each caption, by its hash, that a model has written since a person last did."""
        self._skipped: dict[Path, Skipped] = {}
        self._caption_users: Counter[Path | None] = Counter()
        """How many pictures read each caption file."""
        self._would_read: dict[str, list[str]] = {}
        """The pictures that would read a .txt file, by its folded path."""

    def refresh(self) -> None:
        """Catches up with the journal, and reads again only the files that its new edits name."""
        was_current, self._is_current = self._is_current, False  # If this fails half way, the next reads everything.
        edits = self.journal.read_new()
        self.undone.update(edit.undone for edit in edits if edit.undone)
        for edit in edits:
            for file in edit.files:
                if edit.generated:
                    self._recipes.setdefault(file, {})[edit.generated.sha256] = edit.generated.recipe
                else:
                    self._recipes.pop(file, None)
        if not was_current or any(edit.relist for edit in edits):
            self._read_all()
        else:
            for file in {file for edit in edits for file in (*edit.files, *edit.rewritten)}:
                self._read_again(self.entries[file])
        self._is_current = True

    def forget(self) -> None:
        """Has the next `refresh` read everything, since files have changed that the journal no longer announces."""
        self._is_current = False

    @property
    def skipped(self) -> list[Skipped]:
        return sorted(self._skipped.values(), key=lambda skipped: skipped.file.split("/"))

    def require(self, files: Iterable[str]) -> None:
        """Refuses the names that are not pictures of this data set."""
        refuse_if_any(Problem(file, "is not a picture of this data set") for file in files if file not in self.entries)

    def selected(self, files: Collection[str] | None) -> list[PictureEntry]:
        """Returns the pictures with these names, or all for None."""
        if files is None:
            return list(self.entries.values())
        self.require(files)
        return [self.entries[file] for file in dict.fromkeys(files)]

    def prepare_captions(self, captions: Mapping[str, str], recipe: str | None = None) -> dict[Path, str]:
        """Announces these clean captions in the journal, and returns the files to write for them, with their texts.

        `recipe` marks them as a model's.
        """
        # Saving a caption as it reads also settles an encoding that was a guess.
        entries = self.selected(captions.keys())
        stale = [entry.file for entry in entries if entry.caption != captions[entry.file] or entry.guessed_encoding]
        writes = self._with_affected({file: captions[file] for file in stale})
        targets = {file: self._file_to_write(self.entries[file].path) for file in writes}
        in_the_way = (file for file, target in targets.items() if target.is_dir())
        refuse_if_any(Problem(file, "a folder has the name of its caption file; rename one") for file in in_the_way)

        if recipe:
            for file, text in captions.items():
                self.journal.append(Edit(files=[file], generated=Generated(recipe=recipe, sha256=_hash(text))))
        elif captions:
            adopted = [file for file, text in captions.items() if _hash(text) in self._recipes.get(file, ())]
            self.journal.append(Edit(files=adopted, rewritten=stale))
        if writes.keys() - captions.keys():
            self.journal.append(Edit(relist=True))
        return {targets[file]: text for file, text in writes.items()}

    def _file_to_write(self, picture: Path) -> Path:
        """Returns the file for a picture's new caption.

        That is photo.txt if no other picture, such as photo.png, shares it. Otherwise it is photo.jpg.txt, which takes
        precedence.
        """
        present = self.listing.pictures[picture]
        if present and present.suffix.lower() == ".txt" and len(self._would_read[fold_path(present)]) == 1:
            return present
        return _own_caption_file(picture)

    def _with_affected(self, captions: Mapping[str, str]) -> dict[str, str]:
        """Adds the unchanged captions of the other pictures that would read the files to be written.

        a.jpg.txt would also be read by A.jpg and by a.jpg.png, which therefore get files of their own.
        """
        writes, waiting = dict(captions), list(captions)
        while waiting:
            for file in self._would_read[fold_path(self._file_to_write(self.entries[waiting.pop()].path))]:
                other = self.entries[file]
                if file not in writes and self.listing.pictures[other.path] != _own_caption_file(other.path):
                    writes[file] = other.caption
                    waiting.append(file)
        return writes

    def _read_all(self) -> None:
        listing = self.listing = list_files(self.listing.root)
        captions = read_captions("files", listing)
        self.problems, self.cover = captions.problems, cover_of(listing)
        unused = listing.skipped | captions.unused
        self._skipped = {path: Skipped(file=listing.name(path), reason=reason) for path, reason in unused.items()}
        self._caption_users = Counter(listing.pictures.values())
        self.entries, self._would_read = {}, defaultdict(list)
        for path in listing.pictures:
            file, stat = listing.name(path), path.stat()
            fingerprint = _hash(f"{file}:{stat.st_size}:{stat.st_mtime_ns}")[:32]
            self._store(file, path, fingerprint, captions)
            folded = fold_path(path)
            for name in (folded, folded.rpartition(".")[0]):
                self._would_read[f"{name}.txt"].append(file)

    def _read_again(self, entry: PictureEntry) -> None:
        """Reads one picture's caption again, which may have moved to a file of its own."""
        before, own = self.listing.pictures[entry.path], _own_caption_file(entry.path)
        if own != before and own.is_file():
            self.listing.pictures[entry.path] = own
            self._caption_users.update({own: 1, before: -1})
            if before and not self._caption_users[before]:
                self.listing.skipped[before] = ORPHAN
                self._skipped[before] = Skipped(file=self.listing.name(before), reason=ORPHAN)
        captions = Captions(by_picture={entry.path: entry.caption})
        if path := self.listing.pictures[entry.path]:
            with suppress(BadText):
                captions.add_file(path, entry.path)
        self._store(entry.file, entry.path, entry.fingerprint, captions)

    def _store(self, file: str, picture: Path, fingerprint: str, captions: Captions) -> None:
        caption, path = captions.by_picture.get(picture, ""), self.listing.pictures[picture]
        self.entries[file] = PictureEntry(
            file,
            picture,
            fingerprint,
            has_mask=picture in self.listing.masks,
            caption=caption,
            guessed_encoding=captions.guessed.get(path) if path else None,
            recipe=self._recipes.get(file, {}).get(_hash(caption)),
        )


def _own_caption_file(picture: Path) -> Path:
    return picture.with_name(f"{picture.name}.txt")


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
