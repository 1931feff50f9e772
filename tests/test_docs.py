"""The manual keeps up with the code, and stays short enough to read."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
import torch

import graftlm
from graftlm.cli import make_app
from graftlm.training.settings import parse_settings

MOST_WORDS = 16_000
ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
OTHER_PAGES = ("README.md", "CHANGELOG.md", "examples/README.md", "benchmarks/README.md")
PAGES = {
    path: path.read_text(encoding="utf-8")
    for path in [*(ROOT / name for name in OTHER_PAGES), *sorted(DOCS.rglob("*.md"))]
}
WRITTEN = {path: text for path, text in PAGES.items() if DOCS in path.parents and path.parent.name != "reference"}


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


@pytest.fixture(scope="module")
def reference():
    return runpy.run_path(str(DOCS / "make_reference.py"))["pages"]()


def test_the_manual_keeps_to_its_length():
    assert sum(len(text.split()) for text in WRITTEN.values()) <= MOST_WORDS


def test_the_reference_is_that_of_the_code(reference):
    stored = {path.name: text for path, text in PAGES.items() if path.parent.name == "reference"}
    assert [name for name in stored | reference if stored.get(name) != reference.get(name)] == [], "Run `make docs`."


def test_everything_in_the_reference_has_a_meaning(reference):
    assert re.findall(r"(?m)^\| (`.*?`) .*\|  \|$", "\n".join(reference.values())) == []


def test_every_member_that_users_call_or_implement_is_in_the_reference(reference):
    members = {*dir(graftlm.Encoder()), *dir(graftlm.Generator)} - set(dir(torch.nn.Module()))
    shown = re.findall(r"(?m)^\| `(\w+)", reference["python.md"])
    assert [name for name in members if not name.startswith("_") and name not in shown] == []


def test_the_tables_are_those_of_the_stored_results():
    made = runpy.run_path(str(ROOT / "benchmarks" / "tables.py"))
    tables = made["tables"]()
    assert [path for path, text in PAGES.items() if made["with_tables"](text, tables) != text] == []


def test_every_environment_variable_is_listed():
    source = "\n".join(path.read_text("utf-8") for path in (ROOT / "src").rglob("*.py"))
    assert set(re.findall(r"GRAFTLM_\w+", source)) == set(re.findall(r"GRAFTLM_\w+", PAGES[DOCS / "install.md"]))


def test_the_commands_shown_parse():
    lines = "\n".join(blocks("\n".join(PAGES.values()), "console")).replace("\\\n", " ").splitlines()
    shown = [shlex.split(match[1]) for line in lines if (match := re.search(r"(?:^|-m )graftlm (.*)", line))]
    assert len(shown) >= 30
    app = make_app()
    for words in shown:
        assert app.parse_args(words, exit_on_error=False)[0].__name__ == words[0]


def test_the_flags_and_settings_that_the_prose_names_exist(reference):
    prose = re.sub(r"(?s)```.*?```", "", "\n".join(WRITTEN.values()))
    named = " ".join(re.findall(r"`([^`]+)`", prose))
    names = {*re.findall(r"(?<![\w-])--([a-z][\w-]*)", named), *re.findall(r"--set (\w+)", named)}
    known = set(re.findall(r"`(?:--)?([\w-]+)`", "\n".join(reference.values()).replace("_", "-")))
    of_other_programs = {"build-arg", "gpus", "wheel", "grammar-file"}
    assert {name.replace("_", "-") for name in names} - known - of_other_programs == set()


@pytest.mark.parametrize(
    ("page", "key", "value"),
    [("training.md", "columns", {"photo": {"grid": 4}}), ("research/README.md", "layer_decay", 1.3)],
)
def test_the_configs_shown_are_valid(page, key, value, tmp_path):
    (tmp_path / "config.toml").write_text(blocks(PAGES[DOCS / page], "toml")[0])
    assert getattr(parse_settings({"config": tmp_path / "config.toml"})[0], key) == value


def test_links_lead_somewhere():
    for path, text in PAGES.items():
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (path.parent / name if name else path).read_text("utf-8", "replace")
            headings = re.findall(r"(?m)^#+ (.*)", target)
            anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            assert not anchor or anchor in anchors, f"{path.name} links to {name}#{anchor}"


def test_the_readme_leads_to_every_page():
    missing = [path for path in DOCS.glob("*.md") if f"(docs/{path.name})" not in PAGES[ROOT / "README.md"]]
    assert missing == []


def test_the_files_that_contributors_are_sent_to_exist():
    named = re.findall(r"`([\w/]+(?:\.py|/))`", PAGES[DOCS / "contributing.md"])
    assert len(named) > 20
    places = (ROOT, ROOT / "src" / "graftlm", ROOT / "tests")
    assert [name for name in named if not any((place / name).exists() for place in places)] == []
