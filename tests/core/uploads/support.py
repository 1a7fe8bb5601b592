"""Helpers that make and read uploaded data sets."""

import io
import zipfile
from contextlib import contextmanager

from PIL import Image

from tests.support import picture


def encoded(image, format="PNG", **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def png(seed=0, size=(64, 64)):
    return encoded(picture(*size, seed))


@contextmanager
def _uploaded(datasets, files):
    with datasets.receiving() as upload:
        for name, content in files.items() if isinstance(files, dict) else files:
            with upload.open(name) as file:
                file.write(content.encode() if isinstance(content, str) else content)
        yield upload


def create_dataset(datasets, files):
    with _uploaded(datasets, files) as upload:
        return datasets.create(upload)


def add_files(datasets, id, files):
    with _uploaded(datasets, files) as upload:
        return datasets.editor(id).add_files(upload)


def captions(datasets, id):
    return {image.file: image.caption for image in datasets.read(id).images}


def stored(datasets, id):
    files = datasets.files(id)
    return {str(path.relative_to(files)): path.is_file() and path.read_bytes() for path in files.rglob("*")}


def mask(grey=255):
    return encoded(Image.new("L", (64, 64), grey))


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()
