"""Tables are of use without a model, and must not wait for one."""

import subprocess
import sys

import pytest
from support import COLOURS, write_csv

CODE = """
import sys
from graftlm.config.settings import TrainFlags
from graftlm.tables.schema.inputs import choose_schema, wanted_columns
from graftlm.tables.shaping import open_table

flags = TrainFlags(target="text")
print(*choose_schema(open_table(sys.argv[1], flags, ["text"], wanted_columns(flags)), flags).inputs)
print(*sys.modules)
"""


@pytest.mark.slow
def test_reading_a_table_imports_nothing_of_models(tmp_path):
    command = [sys.executable, "-c", CODE, write_csv(tmp_path / "t.csv", COLOURS)]
    inputs, modules = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert inputs == "colour"
    assert {"torch", "transformers"}.isdisjoint(modules.split())
    packages = {name.split(".")[1] for name in modules.split() if name.startswith("graftlm.")}
    assert {"tables"} <= packages <= {"tables", "media", "config", "core"}
