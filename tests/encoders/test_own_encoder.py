"""The documented example of a user's own input kind."""

import runpy
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from briefly import train_briefly
from chunking import in_chunks
from support import COLOURS, train, write_csv

import graftlm
from graftlm.encoders.base import encoders

EXAMPLE = Path(__file__).parents[2] / "examples" / "place_encoder.py"


@pytest.fixture(autouse=True)
def registry(monkeypatch):
    monkeypatch.setattr(encoders, "items", dict(encoders.items))


@pytest.mark.slow
def test_the_example_runs_and_its_model_loads_through_an_entry_point(lm, cli, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["", lm])
    monkeypatch.setattr(graftlm, "train", partial(graftlm.train, tune="full"))  # a random LM knows no words yet
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert capsys.readouterr().out == "Up north.\nDown south.\n"

    del encoders.items["place"]
    status, _, error = cli("generate", "places", "where=-33.9, 18.4")
    assert status == 2
    assert "Unknown input kind 'place'" in error

    (package := tmp_path / "site" / "places-1.0.dist-info").mkdir(parents=True)
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: places\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text("[graftlm.encoders]\nplace = place_encoder:Place\n")
    for folder in (package.parent, EXAMPLE.parent):
        monkeypatch.syspath_prepend(folder)
    assert cli("generate", "places", "where=-33.9, 18.4")[:2] == (0, "Down south.\n")
    assert "column 'where': '95, 0' is not a place" in cli("generate", "places", "where=95, 0")[2]


def test_options_and_statistics_are_saved(lm, tmp_path):
    @graftlm.register_encoder("length")
    class Length(graftlm.Encoder):
        class Options(graftlm.Encoder.Options):
            power: float = 1.0

        def fit(self, values):
            return {"longest": torch.tensor(max(map(len, values)))}

        def build(self, width):
            self.linear = torch.nn.Linear(1, width)

        def forward(self, values):
            return self.linear(torch.tensor([[(len(v) / self.stats["longest"]) ** self.options.power] for v in values]))

    rows = [{"x": "a", "text": "yes"}, {"x": "abc", "text": "no"}]
    model = train_briefly(rows, lm, input="x:length", columns={"x": {"power": 2}}, out=tmp_path / "model")
    assert graftlm.load(tmp_path / "model").score({"x": "ab"}, "no").logprob == model.score({"x": "ab"}, "no").logprob


def test_a_wrong_shape_and_a_taken_name_are_explained(lm):
    class Flat(graftlm.Encoder):
        def forward(self, values):
            return torch.zeros(len(values))

    graftlm.register_encoder("flat")(Flat)
    with pytest.raises(graftlm.GraftError, match=r"must return \[1, 32\] or \[1, S, 32\]"):
        train([{"x": "a", "text": "yes"}], lm, input="x:flat", null_share=0)
    with pytest.raises(graftlm.GraftError, match="'image' is built in"):
        graftlm.register_encoder("image")(Flat)


def test_statistics_that_cannot_be_saved_are_refused_before_training():
    @graftlm.register_encoder("odd")
    class Odd(graftlm.Encoder):
        def fit(self, values):
            return {"seen": set(values)}

    with pytest.raises(graftlm.GraftError, match="odd encoder of column 'x' cannot be saved"):
        train([{"x": "a", "text": "yes"}], "no-such-lm", input="x:odd")


def test_a_users_kind_can_do_what_the_built_in_ones_do(lm, tmp_path):
    @graftlm.register_encoder("shade")
    class Shade(graftlm.Encoder):
        values_are = "media"

        def build(self, width):
            self.linear = torch.nn.Linear(1, width)

        def collate_column(self, values):
            return {"shades": torch.tensor(values)[:, None]}

        def forward(self, batch):
            return self.linear(batch["shades"])

        def expected_vector_count(self, values):
            return 1

        def preview_for_pages(self, value):
            return {"images": [b"jpeg"], "note": f"<{value}>"}

    rows = [{"x": 0.25, "text": "yes"}, {"x": 0.5, "text": "no"}]
    model = train_briefly(rows, lm, input="x:shade")
    assert "cider" in model.evaluate(rows, report=tmp_path / "report.html", max_new_tokens=2)["metrics"]
    page = (tmp_path / "report.html").read_text("utf-8")
    assert '<img src="data:image/jpeg;base64,anBlZw=="' in page
    assert "&lt;0.25&gt;" in page


def test_values_that_cannot_be_pickled_work_in_a_large_table(lm, tmp_path):
    @graftlm.register_encoder("boxed")
    class Boxed(graftlm.Encoder):
        reads, projects = True, False

        class Box(str):
            pass

        def parse(self, cell, origin):
            return self.Box(cell)

    model = train_briefly(COLOURS, lm, input=["colour:boxed"])
    table = write_csv(tmp_path / "t.csv", COLOURS * 2)
    expected = [result.text for result in model.generate(table, max_new_tokens=2)]
    with in_chunks(size=3, large_above=2):
        assert [result.text for result in model.generate(table, max_new_tokens=2)] == expected


def test_an_unknown_key_inside_a_setting_is_named():
    class Scale(graftlm.Encoder.Options):
        low: int = 0

    class Options(graftlm.Encoder.Options):
        scale: Scale = Scale()

    with pytest.raises(graftlm.GraftError, match=r"^Unknown setting 'scale\.lo'\.$"):
        Options.parse({"scale": {"lo": 1}})


def test_a_member_under_its_former_name_is_refused():
    with pytest.raises(graftlm.GraftError, match=r"Loud defines spell, .* Rename it to_text\."):
        type("Loud", (graftlm.Encoder,), {"spell": lambda self, value: value.upper()})
