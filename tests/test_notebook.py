"""What a notebook shows, and the DataFrame that comes back."""

import pickle
import shutil
from pathlib import Path

import nbformat
import pandas
import pytest
from bs4 import BeautifulSoup
from nbclient import NotebookClient
from support import COLOURS

import graftlm
from graftlm.core.result import Problem, Result

EXAMPLE = Path(__file__).parents[1] / "examples" / "notebook.ipynb"


def cells(shown):
    rows = BeautifulSoup(shown._repr_html_(), "html.parser").find_all("tr")
    return [[cell.get_text().strip() for cell in row.find_all(["th", "td"])] for row in rows]


def test_a_text_is_marked_and_stays_text():
    problem = Problem("unsupported", None, (4, 10), 'No "<i>" says so.')
    result = Result("<b> bright</b>", 0, "stop", [], [], problems=[problem], score=0.257, pass_means="Few are <wrong>.")
    assert cells(result)[1] == ["0", result.text, "review", "0.25", f"unsupported: {problem.message}"]
    assert "Few are &lt;wrong&gt;." in result._repr_html_()
    mark = BeautifulSoup(result._repr_html_(), "html.parser").mark
    assert (mark.get_text(), mark["title"]) == ("bright", problem.message)


def test_results_verdicts_and_scores_are_tables_and_still_lists_and_dicts(colours):
    model = graftlm.load(colours)
    results = model.generate(COLOURS * 4)
    assert (cells(results)[:2], len(cells(results))) == ([["row", "text"], ["0", "apple"]], 51)
    assert "The first 50 are shown" in results._repr_html_() and pickle.loads(pickle.dumps(results)) == list(results)
    verdicts = graftlm.check([{"size": "5 kg", "text": "It weighs 7 kg."}], "text", input="size")
    assert cells(verdicts)[1][:3] == ["0", "It weighs 7 kg.", verdicts[0]["verdict"]]
    assert cells(model.evaluate(COLOURS, metric="chrf"))[1][:2] == ["chrf", "100.00"]


def test_a_dataframe_comes_back_with_its_new_columns(colours):
    model = graftlm.load(colours)
    frame = pandas.DataFrame({"colour": ["red", "blue"], "text": ["mine", None], "id": [7, 8]}, index=["b", "b"])
    found = model.generate(frame, check=True).to_pandas()
    pandas.testing.assert_frame_equal(found[frame.columns], frame)
    assert (found["text_generated"].tolist(), len(frame.columns)) == (["apple", "sky"], 3)
    assert set(found["text_generated_verdict"]) <= {"pass", "review"}
    assert model.generate(frame.set_index("id"), only_missing=True).to_pandas()["text"].to_dict() == {
        7: "mine",
        8: "sky",
    }
    again = graftlm.check(found, "text_generated", model=model).to_pandas()
    assert again["text_generated_verdict_2"].tolist() == found["text_generated_verdict"].tolist()
    assert model.generate([{"colour": "red"}]).to_pandas().to_dict("records") == [{"colour": "red", "text": "apple"}]
    with pytest.raises(graftlm.GraftError, match="Only the results that generate gives"):
        model.score(frame, ["a", "b"]).to_pandas()


@pytest.mark.slow
def test_the_example_runs_in_a_real_kernel(lm, tmp_path):
    """A folder that is named like the default model on the Hub holds a tiny one."""
    shutil.copytree(lm, tmp_path / "HuggingFaceTB" / "SmolLM2-135M")
    notebook, drawn = nbformat.read(EXAMPLE, 4), []
    notebook.cells.insert(0, nbformat.v4.new_code_cell("import graftlm.core.messages as m; m.BAR_AFTER_SECONDS = 0"))

    class Client(NotebookClient):
        def output(self, outs, msg, display_id, cell_index):
            drawn.append(msg["content"].get("data", {}).get("text/html", ""))
            return super().output(outs, msg, display_id, cell_index)

    Client(notebook, timeout=600, resources={"metadata": {"path": str(tmp_path)}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    tables = [output["data"]["text/html"] for output in outputs if output["output_type"] == "execute_result"]
    assert len(tables) == 5 and "description_verdict" in "".join(tables) and "<mark" in tables[-1]
    assert any("<progress" in html for html in drawn) and "<progress" not in str(outputs)
    assert "for Jupyter support" not in str(outputs)  # what rich says without ipywidgets
