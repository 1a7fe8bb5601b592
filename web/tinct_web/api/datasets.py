"""Routes for uploaded data sets."""

import re
from http import HTTPStatus
from typing import Annotated

from fastapi import APIRouter, Body, Header, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import AfterValidator, BaseModel, Field
from starlette.convertors import PathConvertor, register_url_convertor

from tinct_core.config.options import Section
from tinct_core.config.values import MAX_CAPTION_LENGTH
from tinct_core.queue import dataset_deletion
from tinct_core.queue.disk_usage import Freed
from tinct_core.system.errors import Conflict, NotFound
from tinct_core.uploads.datasets.captioning import Captioning
from tinct_core.uploads.datasets.download import zip_name
from tinct_core.uploads.datasets.gallery import GalleryQuery
from tinct_core.uploads.datasets.records import (
    MAX_NAME_LENGTH,
    Added,
    Captioned,
    CaptioningPreview,
    Changed,
    Dataset,
    DatasetContents,
    Gallery,
    NewDataset,
    Preview,
    Removed,
    Step,
)
from tinct_web.api import multipart
from tinct_web.api.dependencies import DatasetsDep, QueueDep
from tinct_web.api.downloads import zipped

router = APIRouter(prefix="/datasets", tags=["data sets"])


def _plain_key(key: str) -> str:
    """Checks an Idempotency-Key, which becomes part of a folder's name in the set's history."""
    if not re.fullmatch("[0-9A-Za-z-]{0,64}", key):
        raise ValueError("must be at most 64 letters, digits and hyphens")
    return key


Caption = Annotated[str, Field(max_length=MAX_CAPTION_LENGTH)]
Key = Annotated[str, AfterValidator(_plain_key), Header()]


class FileNameConvertor(PathConvertor):
    """Matches a path in a route. Unlike `path`, it also matches one with a line break."""

    regex = "(?s:.*)"


register_url_convertor("file_name", FileNameConvertor())


class DatasetList(BaseModel):
    items: list[Dataset]


class StepList(BaseModel):
    items: list[Step]


class Conditional(Section):
    was: list[Caption] | None = None
    """The texts that may be replaced. If the present one is another, the answer is 409. Default: any."""


class CaptionEdit(Conditional):
    caption: Caption


class Renaming(Conditional):
    name: str = Field(min_length=1, max_length=MAX_NAME_LENGTH)


class Selection(Section):
    files: list[str] | None = Field(default=None, min_length=1)
    """The pictures to edit. Default: all."""


class Replacement(Selection):
    find: Caption = Field(min_length=1)
    """The text to find. It is case-sensitive, and not a pattern."""
    replacement: Caption


class Trigger(Selection):
    trigger: Caption = Field(min_length=1)


class Removal(Section):
    files: list[str] = Field(min_length=1)


class Undoing(Section):
    step: str | None = None
    """The id of the edit to undo. If it is not the last one, as on a retry, the answer is 409."""


@router.post("", status_code=HTTPStatus.CREATED, openapi_extra=multipart.openapi_body(name=multipart.NAME))
def upload(request: Request, datasets: DatasetsDep) -> NewDataset:
    """Creates a data set from pictures and their caption files, or from one zip. File names may include folders."""
    with datasets.receiving() as received:
        name = multipart.receive(request, received)
        return datasets.create(received, name)


@router.get("")
def list_datasets(datasets: DatasetsDep, search: str = "") -> DatasetList:
    """Lists the data sets, newest first. Each word of `search` must be in the name, in any case, or be the id."""
    return DatasetList(items=datasets.all(search))


@router.get("/{id}")
def read_dataset(id: str, datasets: DatasetsDep) -> DatasetContents:
    return datasets.read(id)


@router.patch("/{id}")
def rename_dataset(id: str, body: Renaming, datasets: DatasetsDep) -> Dataset:
    return datasets.rename(id, body.name, body.was)


@router.get("/{id}/pictures")
def list_pictures(id: str, query: Annotated[GalleryQuery, Query()], datasets: DatasetsDep) -> Gallery:
    """Returns a page of pictures, each with its caption, bucket, crop and warnings."""
    return datasets.gallery(id, query)


@router.get(
    "/{id}/thumbnails/{file:file_name}", response_class=Response, responses={200: {"content": {"image/jpeg": {}}}}
)
def read_thumbnail(id: str, file: str, datasets: DatasetsDep, if_none_match: Annotated[str, Header()] = "") -> Response:
    path = datasets.thumbnail(id, file)
    # The browser must revalidate each time, since another picture may take the name.
    headers = {"ETag": f'"{path.stem}"', "Cache-Control": "private, no-cache"}
    if headers["ETag"] in if_none_match:
        return Response(status_code=HTTPStatus.NOT_MODIFIED, headers=headers)
    try:
        return Response(path.read_bytes(), media_type="image/jpeg", headers=headers)
    except FileNotFoundError:
        raise NotFound(f"{file} has just been removed") from None


@router.get("/{id}/files.zip", response_class=Response)
def download_dataset(id: str, datasets: DatasetsDep) -> StreamingResponse:
    """Downloads the data set, with each caption in `NAME.txt`. Uploading the zip gives the same set."""
    try:
        return zipped(datasets.files_to_download(id), zip_name(datasets.summary(id).name))
    except FileNotFoundError:
        raise Conflict(f"data set {id} has just been edited; try again") from None


@router.post("/{id}/files", openapi_extra=multipart.openapi_body())
def add_files(id: str, request: Request, datasets: DatasetsDep) -> Added:
    """Adds pictures, and adds or corrects captions and masks. If one file is refused, none is added."""
    editor = datasets.editor(id)  # This refuses a wrong id before the upload and not after it.
    with datasets.receiving() as received:
        multipart.receive(request, received)
        return editor.add_files(received)


@router.post("/{id}/pictures/remove")
def remove_pictures(id: str, body: Removal, datasets: DatasetsDep) -> Removed:
    """Removes pictures from the data set, with their captions and masks. On a full disk, that cannot be undone."""
    return datasets.editor(id).remove_pictures(body.files)


@router.patch("/{id}/captions")
def edit_captions(id: str, captions: Annotated[dict[str, Caption], Body()], datasets: DatasetsDep) -> DatasetContents:
    """Sets the caption of each picture named. A picture with an empty caption gets the job's `prompt`."""
    datasets.editor(id).set_captions(captions)
    return datasets.read(id)


@router.patch("/{id}/captions/{file:file_name}")
def edit_caption(id: str, file: str, body: CaptionEdit, datasets: DatasetsDep, idempotency_key: Key = "") -> Captioned:
    """Sets one picture's caption. A repeat with the same Idempotency-Key changes nothing, also after an undo."""
    return datasets.editor(id).set_caption(file, body.caption, body.was, idempotency_key)


@router.post("/{id}/captions/replace")
def replace_in_captions(id: str, body: Replacement, datasets: DatasetsDep) -> Changed:
    """Replaces a text in the captions."""
    return Changed(changed=datasets.editor(id).replace_text(body.find, body.replacement, body.files))


@router.post("/{id}/captions/replace/preview")
def preview_replacement(id: str, body: Replacement, datasets: DatasetsDep) -> Preview:
    """Says what replacing would change, and changes nothing."""
    return datasets.editor(id).preview_replace(body.find, body.replacement, body.files)


@router.post("/{id}/captions/trigger")
def add_trigger(id: str, body: Trigger, datasets: DatasetsDep) -> Changed:
    """Puts the trigger word first in each caption that lacks it. A picture with no caption stays without one."""
    return Changed(changed=datasets.editor(id).add_trigger(body.trigger, body.files))


@router.post("/{id}/captions/trigger/preview")
def preview_trigger(id: str, body: Trigger, datasets: DatasetsDep) -> Preview:
    """Says what adding the trigger would change, and changes nothing."""
    return datasets.editor(id).preview_trigger(body.trigger, body.files)


@router.post("/{id}/captionings/preview")
def preview_captioning(id: str, datasets: DatasetsDep, request: Captioning | None = None) -> CaptioningPreview:
    """Counts the captions that a captioning would write and replace, and queues nothing."""
    return datasets.editor(id).preview_captioning(request or Captioning())


@router.get("/{id}/history")
def list_history(id: str, datasets: DatasetsDep) -> StepList:
    """Lists the edits that can be undone, newest first."""
    return StepList(items=datasets.editor(id).history())


@router.post("/{id}/undo")
def undo(id: str, datasets: DatasetsDep, body: Undoing | None = None) -> Step:
    """Undoes the last edit, and returns it. Each further call undoes the one before."""
    return datasets.editor(id).undo(body.step if body else None)


@router.delete("/{id}/history")
def clear_history(id: str, datasets: DatasetsDep) -> Freed:
    """Deletes the removed pictures and old captions that are kept for undoing."""
    return Freed(bytes=datasets.editor(id).clear_history())


@router.delete("/{id}", status_code=HTTPStatus.NO_CONTENT)
def delete_dataset(id: str, queue: QueueDep, datasets: DatasetsDep) -> None:
    """Deletes the data set, and cancels its captioning. Jobs that were already submitted keep their own copy."""
    dataset_deletion.delete_dataset(queue, datasets, id)
