import os
import shutil

import pytest
import torch
from shops import RuleJudge
from support import COLOURS, train
from tiny_encoders import save_tiny
from tiny_lms import save_tiny_lm
from tiny_multimodal import HEARING, SEEING, save_tiny_multimodal

from graftlm.cli import main
from graftlm.core.cells import Origin
from graftlm.verdict.judges import panel

torch.set_num_threads(1)  # tiny models gain nothing from more, and test workers would fight over the cores
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["GRAFTLM_CHECKER"] = "none"  # a test that needs an entailment model brings its own
os.environ["GRAFTLM_PICTURE_CHECKER"] = "none"


def pytest_addoption(parser):
    parser.addoption("--device", choices=("cuda", "mps"), help="run tests/devices on this real GPU, not on a stand-in")


def pytest_configure(config):
    if (device := config.getoption("device")) and not getattr(torch, device).is_available():
        raise pytest.UsageError(f"--device {device} needs a real one, and torch {torch.__version__} finds none.")


def pytest_itemcollected(item):
    if "browser" in item.fixturenames:
        item.add_marker("slow")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAFTLM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def judge(monkeypatch):
    """Texts are checked by meaning, with a stand-in for the entailment model."""
    monkeypatch.delenv("GRAFTLM_CHECKER")
    stand_in = RuleJudge()
    monkeypatch.setattr(panel, "load_classifier", lambda reference, device: stand_in)
    return stand_in


@pytest.fixture
def origin(tmp_path):
    return Origin(tmp_path)


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    """Gives the folder of a family's tiny model."""
    root = tmp_path_factory.mktemp("encoders")
    return lambda family: str(root / family if (root / family).exists() else save_tiny(family, root / family))


@pytest.fixture(scope="session")
def tiny_lm(tmp_path_factory):
    """Gives the folder of a family's tiny LM."""
    root = tmp_path_factory.mktemp("lms")

    def folder(family):
        save = save_tiny_multimodal if family in SEEING | HEARING else save_tiny_lm
        return str(root / family if (root / family).exists() else save(root / family, family))

    return folder


@pytest.fixture(scope="session")
def lm(tiny_lm):
    return tiny_lm("llama")


@pytest.fixture(scope="session")
def colours(lm, tmp_path_factory):
    """The folder of a model that writes "apple" for the colour red, and "sky" for blue."""
    folder = tmp_path_factory.mktemp("colours")
    train(COLOURS, lm, out=folder)
    return folder


@pytest.fixture
def cli(capsys):
    """Runs the command in this process, and gives its exit status, stdout and stderr."""

    def run(*words):
        capsys.readouterr()
        status = 0
        try:
            main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (program := next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)):
        (pytest.fail if os.environ.get("GRAFTLM_NEEDS_BROWSER") else pytest.skip)("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def tab(browser):
    page = browser.new_page(viewport={"width": 390, "height": 800})
    yield page
    page.close()
