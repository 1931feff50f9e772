"""Writes a table with added columns, in the format of the file's extension."""

from graftlm.data.writers.files import check_writable, write_table

__all__ = ["check_writable", "write_table"]
