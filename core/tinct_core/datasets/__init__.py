"""Uploaded data sets: a folder each under the home."""

from tinct_core.datasets.records import Dataset, DatasetContents, Gallery, GalleryItem
from tinct_core.datasets.store import Datasets
from tinct_core.datasets.upload import Upload

__all__ = ["Dataset", "DatasetContents", "Datasets", "Gallery", "GalleryItem", "Upload"]
