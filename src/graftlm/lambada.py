"""`graftlm lambada`: finds the passages and the LM, and scores it."""

from typing import Any

from graftlm.config.training import Reading
from graftlm.core.hardware import choose_device
from graftlm.core.pretrained import Reference
from graftlm.data.targets import target_texts
from graftlm.errors import GraftError, first_line
from graftlm.evaluation.lambada import score_lambada
from graftlm.lm.probe import load_lm
from graftlm.lm.vocabulary import Vocabulary
from graftlm.model.graft import lm_dtype
from graftlm.model.parsing import open_table

REPOSITORY, FILE = "EleutherAI/lambada_openai", "data/lambada_test_en.jsonl"


def run_lambada(name: str, data: str | None, device_name: str) -> dict[str, Any]:
    device, table = choose_device(device_name), open_table(data or _fetch(), Reading(), ["text"])
    texts = target_texts(table, table.find("text"), strip=False)
    if not (passages := [(text, table.where(index)) for index, own in enumerate(texts) for text in own]):
        raise GraftError(f"{table.name} has no passage in its column 'text'. Give LAMBADA's test file.")
    reference = Reference(name).pinned()
    vocabulary, dtype = Vocabulary(reference), lm_dtype("auto", "full", reference, device)
    report = score_lambada(load_lm(reference, vocabulary.size, dtype, device, embeddings=True), vocabulary, passages)
    report["settings"] |= {"lm": name, "revision": reference.revision}
    return dict(report)


def _fetch() -> str:
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(REPOSITORY, FILE, repo_type="dataset")
    except Exception as error:  # the hub client's errors share no base class
        raise GraftError(
            f"Cannot fetch {FILE} of the data set {REPOSITORY}: {first_line(error).rstrip('.')}. "
            "Give a copy with --data: a table with a passage in each cell of the column 'text'."
        ) from error
