"""Fixtures import what they need themselves, since xdist's first process loads this file and runs no test."""

import gc
import os
import shutil
import sys

import pytest

os.environ["OMP_NUM_THREADS"] = "1"  # tiny models gain nothing from more, and test workers would fight over the cores
os.environ["GRAFTLM_CHECKER"] = "none"  # a test that needs an entailment model brings its own
os.environ["GRAFTLM_PICTURE_CHECKER"] = "none"

# Containers often forbid bytecode files. Every process that a test starts would then compile all of graftlm again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# The libraries keep a million objects alive, and at the usual rate the collector would go over them again and again.
gc.set_threshold(100_000)

# These files start first, so that the workers end together.
LONGEST = ("test_whole_path.py", "test_shards.py", "test_processes.py", "test_on_a_device.py", "test_default_judge.py")


def pytest_addoption(parser):
    parser.addoption("--device", choices=("cuda", "mps"), help="run tests/devices on this real GPU, not on a stand-in")


def pytest_configure(config):
    if device := config.getoption("device"):
        import torch

        if not getattr(torch, device).is_available():
            raise pytest.UsageError(f"--device {device} needs a real one, and torch {torch.__version__} finds none.")


def pytest_itemcollected(item):
    if "browser" in item.fixturenames:
        item.add_marker("slow")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in LONGEST)


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """What is alive between two test files stays alive, so later collections need not look at it."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def no_large_lm():
    """A run that is given no LM may choose a large one, which would be downloaded wherever the Hub can be reached."""
    from graftlm.core.pretrained import Reference

    def pinned(reference, unguarded=Reference.pinned):
        is_large = "SmolLM2-1.7B" in reference.name or reference.name.startswith("Qwen/")
        assert not is_large or os.path.isdir(reference.name), f"A test has reached {reference.name}."  # noqa: PTH112
        return unguarded(reference)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Reference, "pinned", pinned)
        yield


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAFTLM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def judge(monkeypatch):
    """Texts are checked by meaning, with a stand-in for the entailment model."""
    from shops import RuleJudge

    monkeypatch.delenv("GRAFTLM_CHECKER")
    stand_in = RuleJudge()
    monkeypatch.setattr("graftlm.verdict.judges.panel.load_classifier", lambda reference, device: stand_in)
    return stand_in


@pytest.fixture
def origin(tmp_path):
    from graftlm.core.cells import Origin

    return Origin(tmp_path)


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    """Gives the folder of a family's tiny model."""
    from tiny_encoders import save_tiny

    root = tmp_path_factory.mktemp("encoders")
    return lambda family: str(root / family if (root / family).exists() else save_tiny(family, root / family))


@pytest.fixture(scope="session")
def tiny_lm(tmp_path_factory):
    """Gives the folder of a family's tiny LM."""
    from tiny_lms import save_tiny_lm
    from tiny_multimodal import HEARING, SEEING, save_tiny_multimodal

    root = tmp_path_factory.mktemp("lms")

    def folder(family):
        save = save_tiny_multimodal if family in SEEING | HEARING else save_tiny_lm
        return str(root / family if (root / family).exists() else save(root / family, family))

    return folder


@pytest.fixture(scope="session")
def lm(tmp_path_factory):
    """The folder of a Llama with two layers. A test about the layers takes one of `tiny_lm`, which have three."""
    from tiny_lms import save_tiny_lm

    return str(save_tiny_lm(tmp_path_factory.mktemp("lms") / "llama", "llama", num_hidden_layers=2))


@pytest.fixture(scope="session")
def parrot(tmp_path_factory):
    """Gives the folder of a chat LM that answers everything with a text. See `save_parrot`."""
    from functools import cache

    from tiny_lms import save_parrot

    return cache(lambda *texts, **changes: str(save_parrot(tmp_path_factory.mktemp("parrot"), texts, **changes)))


@pytest.fixture(scope="session")
def colours(lm, tmp_path_factory):
    """The folder of a model that writes "apple" for the colour red, and "sky" for blue."""
    from support import COLOURS, train

    folder = tmp_path_factory.mktemp("colours")
    train(COLOURS, lm, out=folder)
    return folder


@pytest.fixture
def cli(capsys):
    """Runs the command in this process, and gives its exit status, stdout and stderr."""
    from graftlm.cli import main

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
