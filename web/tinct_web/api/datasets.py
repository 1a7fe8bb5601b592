"""Routes for uploaded data sets."""

from http import HTTPStatus
from typing import Annotated

from fastapi import APIRouter, Body, Form, UploadFile
from pydantic import BaseModel, Field

from tinct_core.datasets import Dataset, DatasetContents
from tinct_core.values import MAX_CAPTION_LENGTH
from tinct_web.api.shared import TheDatasets

router = APIRouter(prefix="/datasets", tags=["data sets"])

Caption = Annotated[str, Field(max_length=MAX_CAPTION_LENGTH)]


class DatasetList(BaseModel):
    items: list[Dataset]


@router.post("", status_code=HTTPStatus.CREATED)
def upload(files: list[UploadFile], datasets: TheDatasets, name: Annotated[str, Form(max_length=200)] = "") -> Dataset:
    """Pictures and their caption files, at most 1,000 files, or one zip of any number."""
    return datasets.create([(file.filename or "", file.file) for file in files], name)


@router.get("")
def list_datasets(datasets: TheDatasets) -> DatasetList:
    return DatasetList(items=datasets.all())


@router.get("/{id}")
def read_dataset(id: str, datasets: TheDatasets) -> DatasetContents:
    return datasets.read(id)


@router.patch("/{id}/captions")
def edit_captions(id: str, captions: Annotated[dict[str, Caption], Body()], datasets: TheDatasets) -> DatasetContents:
    """Sets the caption of each picture named. An empty one makes the job's `prompt` apply."""
    datasets.set_captions(id, captions)
    return datasets.read(id)


@router.delete("/{id}", status_code=HTTPStatus.NO_CONTENT)
def delete_dataset(id: str, datasets: TheDatasets) -> None:
    """Jobs already submitted keep their own copy."""
    datasets.delete(id)
