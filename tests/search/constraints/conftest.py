import pytest
from records import FRUIT, FRUIT_TARGETS, PROSE, memorise

import graftlm


@pytest.fixture(scope="session")
def made(tiny_lm, tmp_path_factory):
    """`prose` writes two sentences, `fruit` has a target of each kind, and `wild` has learned nothing."""
    root, lm = tmp_path_factory.mktemp("ruled"), tiny_lm("llama")
    memorise(PROSE, lm, out=root / "prose", input="name:text", for_facts=False, steps=130, batch_size=2)
    targets = [*FRUIT_TARGETS[:4], "text:text"]
    memorise(FRUIT, lm, target=targets, out=root / "fruit", input="key:text", blank="empty", steps=120)
    memorise(PROSE, lm, out=root / "wild", input="name:text", for_facts=False, steps=1, lr=1e-9)
    return root


@pytest.fixture(scope="session")
def prose(made):
    return graftlm.load(made / "prose", device="cpu")


@pytest.fixture(scope="session")
def fruit(made):
    return graftlm.load(made / "fruit", device="cpu")


@pytest.fixture(scope="session")
def wild(made):
    return graftlm.load(made / "wild", device="cpu")
