"""The types of the routes' parameters."""

from typing import Annotated, TypeVar

from fastapi import Body, Header, Path
from pydantic import AfterValidator, BaseModel, Field, StringConstraints

from graftlm.core.cells import to_text

T = TypeVar("T")
Posted = Annotated[T, Body(embed=True)]  # A key of the request's JSON body.
Id = Annotated[int, Path(ge=0, lt=2**53)]
Number = Annotated[int, Field(ge=-1, lt=2**53)]
Tab = Annotated[str, Header(alias="X-Tab", max_length=64)]
Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200)]


class ColumnChoice(BaseModel, extra="forbid", allow_inf_nan=False):
    sheet: Number
    targets: list[str] = Field(min_length=1)
    inputs: list[str] | None = Field(default=None, min_length=1)  # Each is COL or COL:KIND.
    strip_html: bool = True
    prompt: Annotated[str, Field(max_length=20_000), AfterValidator(to_text)] = ""
    minutes: float | None = Field(default=None, gt=0)
