import pytest
from records import FRUIT, FRUIT_TARGETS, PROSE
from support import overfit

import graftlm


@pytest.fixture(scope="session")
def made(lm, tmp_path_factory):
    """`prose` writes two sentences, `fruit` has a target of each kind, and `wild` has learned nothing."""
    root = tmp_path_factory.mktemp("ruled")
    overfit(PROSE, lm, out=root / "prose", input="name:text", steps=200, for_facts=False, null_share=0)
    overfit(
        FRUIT,
        lm,
        target=[*FRUIT_TARGETS[:4], "text:text"],
        out=root / "fruit",
        input="key:text",
        steps=350,
        blank="empty",
        null_share=0,
    )
    overfit(PROSE, lm, out=root / "wild", input="name:text", steps=1, lr=1e-9, for_facts=False)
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
