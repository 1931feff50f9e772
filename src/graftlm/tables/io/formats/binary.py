"""Registers the formats of the package `binary`, without importing it."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from graftlm.tables.io.formats.base import Format, register, starts_with


def _later(module: str, *names: str) -> list[Callable[..., Any]]:
    def function(name: str) -> Callable[..., Any]:
        return lambda *arguments: getattr(import_module(f"graftlm.tables.io.binary.{module}"), name)(*arguments)

    return list(map(function, names))


read_parquet, write_parquet, read_arrow = _later("parquet", "read_parquet", "write", "read_arrow")
read_xlsx, write_xlsx, check, protected = _later("xlsx", "read") + _later("xlsx_writer", "write", "check", "protected")
_IS_ZIP = starts_with(rb"PK\x03\x04|PK\x05\x06")

register(Format("Parquet", (".parquet",), read_parquet, write_parquet, starts_with(rb"PAR1.*?\0"), binary=True))
register(Format("Arrow", (".arrow", ".feather"), read_arrow, sniff=starts_with(rb"ARROW1\0\0|\xff{4}"), binary=True))
register(
    Format(
        "xlsx", (".xlsx",), read_xlsx, write_xlsx, _IS_ZIP, binary=True, streams=False, check=check, protected=protected
    )
)
