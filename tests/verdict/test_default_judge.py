"""The real default judge on made-up texts, so that a change that makes the verdicts worse fails."""

import json
import os
from pathlib import Path

import pytest
from sklearn.metrics import roc_auc_score

import graftlm
from graftlm.verdict.judges.panel import Panel


@pytest.mark.slow
def test_false_texts_are_flagged_and_true_ones_pass(monkeypatch):
    monkeypatch.delenv("GRAFTLM_CHECKER")
    if not Panel().for_texts("english"):
        assert not os.environ.get("GRAFTLM_NEEDS_JUDGE"), "The default judge cannot be downloaded."
        pytest.skip("the default judge cannot be downloaded")
    lines = (Path(__file__).parent / "made_up_texts.jsonl").read_text("utf-8").splitlines()
    rows = [row for row in map(json.loads, lines) if row["english"]]
    found = graftlm.check([{"source": row["source"], "text": row["text"]} for row in rows], "text")
    wrong = [row for row, each in zip(rows, found, strict=True) if row["faithful"] != (each["verdict"] == "pass")]
    assert sum(not row["faithful"] for row in wrong) <= 2, wrong
    assert sum(row["faithful"] for row in wrong) <= 5, wrong
    assert roc_auc_score([row["faithful"] for row in rows], [each["score"] for each in found]) > 0.95
