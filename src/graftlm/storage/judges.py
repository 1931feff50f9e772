"""Copies the judges that a model's verdicts need into its folder."""

import shutil
from pathlib import Path

from graftlm.core.errors import GraftError
from graftlm.core.messages import warn
from graftlm.core.pretrained import Reference, Unavailable
from graftlm.model.graft import Graft
from graftlm.model.verdicts import needed_roles
from graftlm.verdict.judges.choice import NAME_FILE, Role
from graftlm.verdict.judges.classifier import Classifier
from graftlm.verdict.judges.panel import CPU
from graftlm.verdict.judges.pictures import PictureJudge

COPIED = (".safetensors", ".json", ".txt", ".model", ".jinja")


def needed_judges(model: Graft) -> dict[Role, Reference]:
    """One copy serves if the English judge also reads the summaries."""
    judges, roles = model.spec.judges, needed_roles(model.spec, model.columns)
    if "summaries" in roles and judges.name("summaries") == judges.name("english"):
        roles.remove("summaries")
    return {role: found for role in roles if (found := judges.reference(role))}


def judge_files(role: Role, judge: Reference) -> list[Path]:
    """Loading fetches the files that are needed, and shows that they work."""
    (PictureJudge if role == "pictures" else Classifier)(judge, CPU)
    assert judge.folder
    paths = [path for path in judge.folder.iterdir() if path.suffix in COPIED and path.is_file()]
    if not any(path.suffix == ".safetensors" for path in paths):
        raise Unavailable(f"{judge.name} has no safetensors, and a model folder holds no pickled weights.")
    return paths


def copy_judges(model: Graft, folder: Path) -> None:
    """A judge that cannot be had must not cost the user a trained model."""
    for role, judge in needed_judges(model).items():
        try:
            paths = judge_files(role, judge)
        except GraftError as error:
            warn(f"The model is saved without its checker. {error}")
            continue
        (folder / role).mkdir(parents=True)
        for path in paths:
            shutil.copyfile(path, folder / role / path.name)
        (folder / role / NAME_FILE).write_text(f"{model.spec.judges.name(role)}\n", encoding="utf-8")
