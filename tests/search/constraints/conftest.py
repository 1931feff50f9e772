import pytest
from records import FRUIT, FRUIT_TARGETS, PROSE, memorise

import graftlm


@pytest.fixture(scope="session")
def made(tiny_lm, tmp_path_factory):
    """Gives a model's folder. `prose` writes two sentences, `fruit` has a target of each kind, `wild` knows nothing."""
    root, lm = tmp_path_factory.mktemp("ruled"), tiny_lm("llama")
    recipes = {
        "prose": (PROSE, {"input": "name:text", "for_facts": False, "steps": 130, "batch_size": 2}),
        "fruit": (
            FRUIT,
            {"target": [*FRUIT_TARGETS[:4], "text:text"], "input": "key:text", "blank": "empty", "steps": 120},
        ),
        "wild": (PROSE, {"input": "name:text", "for_facts": False, "steps": 1, "lr": 1e-9}),
    }

    def folder(name):
        rows, settings = recipes[name]
        if not (root / name).exists():
            memorise(rows, lm, out=root / name, **settings)
        return root / name

    return folder


@pytest.fixture(scope="session")
def prose(made):
    return graftlm.load(made("prose"), device="cpu")


@pytest.fixture(scope="session")
def fruit(made):
    return graftlm.load(made("fruit"), device="cpu")


@pytest.fixture(scope="session")
def wild(made):
    return graftlm.load(made("wild"), device="cpu")
