"""The base of every JSON file that Tinct stores and must open again in later releases."""

from typing import ClassVar

from pydantic import BaseModel, field_validator

from tinct_core.errors import Refusal


class Stored(BaseModel):
    NEWEST: ClassVar[int] = 1
    FILE: ClassVar[str] = ""
    """Its name, unless that is the class's with .json."""
    format: int = 1

    @field_validator("format")
    @classmethod
    def _is_known(cls, number: int) -> int:
        if number > cls.NEWEST:
            cause = f"is stored in format {number}, and this release reads up to {cls.NEWEST}; upgrade Tinct"
            raise Refusal.of(cls.FILE or f"{cls.__name__.lower()}.json", cause)
        return number
