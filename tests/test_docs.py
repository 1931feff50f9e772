"""The manual keeps up with the code."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

import graftlm
from graftlm.cli import make_app
from graftlm.config.serving import Serving
from graftlm.config.settings import Decoding, Running, TrainSettings
from graftlm.encoders.base import encoders
from graftlm.methods.base import methods
from graftlm.training.settings import parse_settings

ROOT = Path(__file__).parents[1]
PAGES = {
    path: path.read_text(encoding="utf-8")
    for path in [
        ROOT / "README.md",
        ROOT / "CHANGELOG.md",
        ROOT / "examples" / "README.md",
        *sorted(ROOT.glob("docs/*.md")),
    ]
}


def pages(*names):
    return "\n".join(PAGES[ROOT / "docs" / f"{name}.md"] for name in names)


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


@pytest.mark.parametrize(
    ("classes", "names"),
    [
        ([TrainSettings, Running, Decoding], ["settings"]),
        ([Serving], ["serving"]),
        ([method.Options for method in methods.all().values()], ["methods"]),
        ([encoder.Options for encoder in encoders.items.values()], ["settings", "media"]),
    ],
)
def test_every_setting_is_documented(classes, names):
    assert [key for own in classes for key in own.model_fields if f"`{key}`" not in pages(*names)] == []


def test_every_public_name_is_documented():
    names = [*graftlm.__all__, *(name for name in vars(graftlm.Generator) if not name.startswith("_"))]
    assert [name for name in names if not re.search(rf"[`.]{name}\b", pages("python", "encoders"))] == []


def test_the_commands_shown_parse():
    lines = "\n".join(blocks("\n".join(PAGES.values()), "console")).replace("\\\n", " ").splitlines()
    shown = [shlex.split(line, comments=True) for line in lines if line.startswith("graftlm ") and "[" not in line]
    assert len(shown) >= 10
    for words in shown:
        assert make_app().parse_args(words[1:], exit_on_error=False)[0].__name__ == words[1]


def test_the_config_shown_is_valid(tmp_path):
    (tmp_path / "config.toml").write_text(blocks(pages("settings"), "toml")[0])
    settings, options = parse_settings({"config": tmp_path / "config.toml"})
    assert (settings.columns, options.source_layers) == ({"photo": {"grid": 4}}, 4)


def test_the_papers_config_is_valid(tmp_path):
    (tmp_path / "config.toml").write_text(blocks(pages("methods"), "toml")[0])
    assert parse_settings({"config": tmp_path / "config.toml"})[0].layer_decay == 1.3


def test_the_encoder_shown_is_the_example():
    assert blocks(pages("encoders"), "python")[0] in (ROOT / "examples" / "place_encoder.py").read_text()


def test_links_lead_somewhere():
    for path, text in PAGES.items():
        for name, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", text):
            headings = re.findall(r"^#+ (.*)", (path.parent / name).read_text("utf-8", "replace"), re.MULTILINE)
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_tables_are_those_of_the_stored_results():
    made = runpy.run_path(str(ROOT / "benchmarks" / "tables.py"))
    tables = made["tables"]()
    assert [path.name for path, text in PAGES.items() if made["with_tables"](text, tables) != text] == []


def test_the_files_that_the_architecture_names_exist():
    named = re.findall(r"`([\w/]+(?:\.py|/))`", pages("architecture"))
    assert len(named) > 20
    places = (ROOT, ROOT / "src" / "graftlm", ROOT / "tests")
    assert [name for name in named if not any((place / name).exists() for place in places)] == []
