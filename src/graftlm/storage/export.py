"""Exports a model for offline use, or one that is only the LM on a prompt for transformers, llama.cpp or Ollama."""

import contextlib
import copy
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from graftlm.config.exporting import Exporting
from graftlm.core.errors import ModelError
from graftlm.core.messages import note, warn
from graftlm.methods.base import MethodSpec
from graftlm.model.columns import Columns
from graftlm.model.graft import Graft
from graftlm.model.spec import Spec
from graftlm.storage.folder import (
    NEW_FOLDER,
    STAGING,
    check_export_destination,
    locked,
    remove_unused,
    writing,
)
from graftlm.storage.judges import judge_files, needed_judges
from graftlm.storage.prompt import PROMPT, Prompt
from graftlm.storage.sharing import held_examples, save_for_others

# The stored settings of the search that no other engine has, each with the value at which it has no effect.
OWN_SETTINGS: dict[str, object] = {"steer": False, "check": False, "guidance": 1, "no_repeat_ngram": 0}
OWN_SETTINGS |= {"repetition_penalty": 1, "trim": False, "openings": [], "worn": []}
OWN_SETTINGS |= {"max_sentences": 0, "loop_penalty": 0, "usual_tokens": 0, "sections": [], "map_reduce": False}
# These are the settings that only one of them lacks.
LACKING: dict[str, Any] = {"gguf": {"beams": 1, "min_new_tokens": 0}, "transformers": {"stop": []}}


def why_not_exportable(spec: Spec, method_spec: MethodSpec, columns: Columns, as_text: bool = False) -> str | None:
    """Returns the reason, if there is one. With `as_text`, it answers for a model whose columns have no vectors."""
    for column, encoder in columns:
        is_seen = column.kind == "image" and encoder.goes_through_tower and len(columns.perceived) == 1
        if not (encoder.has_text_form or is_seen):
            return f"the {column.kind} column {column.name!r} cannot be written into a prompt"
    if reason := method_spec.why_not_plain:
        return reason
    if columns.projecting and not as_text:
        return "some inputs get learned vectors, which training with --as-text turns off"
    if spec.lm_bits:
        return "its LoRA matrices belong to the LM in 4 bits"
    if spec.tune == "frozen":
        return "with a frozen LM, all that it learned is in vectors"
    return None


def check_export(model: Graft, folder: Path, settings: Exporting, as_text: bool = False) -> None:
    """Raises what would keep the export from ending, before any slow work."""
    check_export_destination(folder)
    if settings.format == "graftlm":
        return
    if reason := why_not_exportable(model.spec, model.method_spec, model.columns, as_text):
        raise ModelError(f"Other engines cannot run this model: {reason}.", "Use `graftlm generate`, or train again.")
    Prompt.of(model)
    if settings.format == "gguf":
        from graftlm.storage.llama_cpp.bundle import check_bundle

        check_bundle(model)


def export_model(model: Graft, folder: Path, settings: Exporting) -> list[str]:
    """Returns the warnings about what the other engine does not do."""
    check_export(model, folder, settings)
    with writing(folder, "export", NEW_FOLDER), _made_whole(folder) as made:
        advice, warnings = _write_whole(model, made) if settings.format == "graftlm" else _write(model, made, settings)
    note(f"Exported to {folder}. {advice}")
    for warning in warnings:
        warn(warning)
    return warnings


def _write_whole(model: Graft, folder: Path) -> tuple[str, list[str]]:
    judges = needed_judges(model)
    for role, judge in judges.items():  # Without one, no text would pass on the other machine.
        judge_files(role, judge)
    held = save_for_others(model, folder, "FOLDER", self_contained=True, is_whole=True)
    warnings = [] if judges else ["It has no checker, since GRAFTLM_CHECKER is none."]
    return f"It needs no network. It holds values from your data: {held}.", warnings


def _write(model: Graft, folder: Path, settings: Exporting) -> tuple[str, list[str]]:
    """Returns how to use the folder, and warnings about what does not go along."""
    prompt, decoding = Prompt.of(model), model.spec.decoding
    prompt.write(model, folder)
    if settings.format == "gguf":
        from graftlm.storage.llama_cpp.bundle import write_bundle

        advice, warnings = write_bundle(model, prompt, folder, settings.bits or 16)
    else:
        advice, warnings = _write_transformers(model, prompt, folder)
    if count := len(model.spec.frame.examples):
        advice += f" Its prompt holds values from your data: {held_examples(count)}."
    if not prompt.is_exact:
        warnings.append("Other engines cut the examples' texts into other tokens, so some texts will differ.")
    for path in folder.iterdir():
        shutil.copymode(folder / PROMPT, path)  # safetensors makes its files private.
    neutral = OWN_SETTINGS | LACKING[settings.format]
    if lost := [key for key, value in neutral.items() if getattr(decoding, key) != value]:
        effect = " Without steering, a model states fewer facts." if decoding.steer else ""
        effect += " Without trimming, texts keep their unsupported sentences." if "trim" in lost else ""
        warnings.append(f"These stored settings do not go along: {', '.join(lost)}.{effect}")
    if model.spec.has_long_rows:
        warnings.append("Other engines read no row in pieces, so a row and its text must fit in the LM's context.")
    return advice, warnings


@contextlib.contextmanager
def _made_whole(folder: Path) -> Iterator[Path]:
    """Yields a folder to fill, whose files then move to `folder`. After a failure, nothing is left.

    It is not one of tempfile's, because on Windows their files would stay readable by the owner alone.
    """
    made = folder / f"{STAGING}-{secrets.token_hex(4)}"
    with locked(folder):
        remove_unused(folder)  # An export that was killed has left its files.
        try:
            made.mkdir()
            yield made
            for path in sorted(made.iterdir()):  # A model folder's manifest comes last.
                path.replace(folder / path.name)
        finally:
            shutil.rmtree(made, ignore_errors=True)


def _write_transformers(model: Graft, prompt: Prompt, folder: Path) -> tuple[str, list[str]]:
    model.lm.export(folder, weights=True, merged=True)
    if model.perception:
        model.perception.tower.save(folder)
    tokenizer = copy.deepcopy(model.template.tokenizer.pretrained)
    tokenizer.chat_template = prompt.transformers_template(model)
    tokenizer.save_pretrained(folder)
    GenerationConfig(**_generation(model)).save_pretrained(folder)
    unheld = "Other engines do not hold a text to this model's rules, nor a target to its kind."
    return f"Its {PROMPT} says how to spell a row.", [unheld] if model.spec.is_constrained(model.spec.decoding) else []


def _generation(model: Graft) -> dict[str, Any]:
    """Returns the stored defaults, without the rules on repeats, which in transformers also count the prompt."""
    decoding, end = model.spec.decoding, model.template.end_token
    settings: dict[str, Any] = {"eos_token_id": end, "pad_token_id": end, "max_new_tokens": decoding.max_new_tokens}
    settings |= {"min_new_tokens": decoding.min_new_tokens} if decoding.min_new_tokens else {}
    if decoding.temperature:
        return settings | {"do_sample": True} | decoding.model_dump(include={"temperature", "top_k", "top_p"})
    # Other engines do not steer, so they need the usual reward for length.
    beam_search = {"num_beams": decoding.beams, "length_penalty": 1.0 if decoding.steer else decoding.length_penalty}
    return settings | beam_search if decoding.beams > 1 else settings
