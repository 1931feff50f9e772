"""Exports a model that is only the LM on a prompt, to a folder that transformers and other engines load."""

import copy
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from graftlm.core.messages import GraftError, first_line, note, warn
from graftlm.methods.base import MethodSpec
from graftlm.model.columns import Columns
from graftlm.model.graft import Graft
from graftlm.model.spec import Spec
from graftlm.storage.folder import is_failed_write

PROMPT = "prompt.json"


def why_not_exportable(spec: Spec, method_spec: MethodSpec, columns: Columns, as_text: bool = False) -> str | None:
    """Returns the reason, if there is one. With `as_text`, it answers for a model trained with that flag."""
    for column, encoder in columns:
        if not encoder.has_text_form:
            return f"the {column.kind} column {column.name!r} cannot be written into a prompt"
    if reason := method_spec.why_no_fast_runner or method_spec.why_not_exportable:
        return reason
    if columns.projecting and not as_text:
        return "some inputs get learned vectors, which training with --as-text turns off"
    if spec.lm_bits:
        return "its LoRA matrices belong to the LM in 4 bits"
    if spec.tune == "frozen":
        return "with a frozen LM, all that it learned is in vectors"
    return None


def export_model(model: Graft, folder: Path) -> None:
    if reason := why_not_exportable(model.spec, model.method_spec, model.columns):
        raise GraftError(f"Other engines cannot run this model: {reason}. Use `graftlm generate`, or train again.")
    try:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise GraftError(f"{folder} is not an empty folder. Give --out a new one.")
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:  # `folder` never holds half a model.
            _write(model, made := Path(scratch, "model"))
            for path in made.iterdir():
                shutil.copymode(made / PROMPT, path)  # safetensors makes its files private.
            if folder.exists():
                for path in made.iterdir():
                    path.replace(folder / path.name)
            else:
                made.replace(folder)
    except Exception as error:
        if not is_failed_write(error):
            raise
        raise GraftError(f"Cannot export to {folder}: {first_line(error)}. Give --out another folder.") from error
    note(f"Exported to {folder}. Its {PROMPT} says how to spell a row.")
    if model.spec.fields or model.spec.decoding.rules:
        warn("Other engines do not hold a text to this model's rules, nor a target to its kind.")


def _write(model: Graft, folder: Path) -> None:
    template, frame = model.template, model.spec.frame
    model.lm.export(folder, weights=True, merged=True)
    before = frame.opening + (f"{frame.prompt}\n" if frame.prompt else "")
    after = frame.cue if frame.chat else f"\n{frame.cue}"
    tokenizer, sample = copy.deepcopy(template.tokenizer.pretrained), {"a": "b"}
    ids = template.source(sample)[0]

    def fits(start: str, specials: bool) -> bool:
        return tokenizer(f"{start}{before}a: b{after}", add_special_tokens=specials)["input_ids"] == ids

    bos = template.tokenizer.decode(template.tokenizer.bos, markers=True)
    ways = [way for way in (("", False), (bos, False), ("", True)) if fits(*way)]
    if not ways:
        raise GraftError(f"The tokenizer of {model.spec.lm} cannot spell the prompt from one text. Change --lm.")
    before, specials = ways[0][0] + before, ways[0][1]
    # The chat template's one message is the row's lines. There is none if only the tokenizer can add the BOS token.
    texts = [json.dumps(text, ensure_ascii=False) for text in (before, after)]
    tokenizer.chat_template = f"{{{{ {texts[0]} + messages[-1]['content'] + {texts[1]} }}}}" if not specials else None
    tokenizer.save_pretrained(folder)
    GenerationConfig(**_generation(model)).save_pretrained(folder)
    described = {"before": before, "columns": model.columns.names, "after": after, "add_special_tokens": specials}
    described |= {"max_source_tokens": model.spec.max_source_tokens, "decoding": model.spec.decoding.model_dump()}
    described |= {"fields": frame.fields} if frame.fields else {}
    (folder / PROMPT).write_text(json.dumps(described, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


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
