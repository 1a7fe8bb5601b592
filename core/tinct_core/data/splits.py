"""Recognizes the validation and test splits of a data set by their names."""

from collections.abc import Collection
from pathlib import Path

from tinct_core.data import kohya
from tinct_core.data.file_names import files_by_folder, words

# These are the names that `datasets` knows. They are repeated here, since it takes a second to import.
TRAIN = frozenset({"train", "training"})
OTHER_SPLITS = frozenset({"validation", "valid", "dev", "val", "test", "testing", "eval", "evaluation"})


def of_other_splits(pictures: Collection[Path], root: Path) -> set[Path]:
    """Returns the pictures that belong to another split than train.

    They are those in `test/` beside `train/` or in `cats_val/` beside `cats_train/`, and `test-01.jpg` beside
    `train-01.jpg`. Such a name counts only if its training counterpart is there.
    """
    named = [
        (folder.parent, words(folder.name), within)
        for folder, within in files_by_folder(pictures, root).items()
        if not kohya.concept_named(folder.name)
    ]
    numbered = ((path, words(path.stem)) for path in pictures if any(map(str.isdigit, path.stem)))
    named += [(path.parent, name, [path]) for path, name in numbered if name & (TRAIN | OTHER_SPLITS)]
    train_splits = {(parent, name - TRAIN) for parent, name, _ in named if name & TRAIN}
    others = [(parent, name - OTHER_SPLITS, within) for parent, name, within in named if name & OTHER_SPLITS]
    return {path for parent, name, within in others if (parent, name) in train_splits for path in within}
