"""Brings what earlier releases stored into today's form, so that no other code asks for its age.

To change the format, raise `FORMAT_VERSION`, add a step to `MODEL_STEPS` or `RUN_STEPS`, and run
`tests/make_fixtures.py`. A key that is only added, with a default that suits the older data, needs no step.
"""

import json
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from copy import deepcopy
from functools import cache, partial
from importlib.resources import files
from typing import Any, get_args

from pydantic import TypeAdapter

from graftlm.config.base import Settings
from graftlm.config.settings import Dtype
from graftlm.core.cells import Digest, fingerprint

Json = dict[str, Any]

FORMAT_VERSION = 10
EARLIER_DIGESTS = "earlier_digests"  # It is a key of the training record.
# These are the words of --as-is, by the format that brought them.
RECOGNISED_IN_5 = ["shop", "chat", "nested", "packed", "spans", "media", "formats", "entities", "quotes", "columns"]
RECOGNISED_IN_5 += ["duplicates"]
RECOGNISED_IN_6 = ["ratings", "headings", "ids", "escapes"]
OPTIONAL_IN_JOURNALS = ("steer", "lexicon", "fields", "lexicons")


def migrate(manifest: Json) -> None:
    """Takes the manifest of a model folder or of a checkpoint to today's format, step by step."""
    run = manifest.get("training", manifest).get("run")
    for version in range(manifest["format_version"] + 1, FORMAT_VERSION + 1):
        for step in MODEL_STEPS.get(version, ()) if "model" in manifest else ():
            step(manifest, manifest["model"])
        for run_step in RUN_STEPS.get(version, ()) if run else ():
            run_step(run)
    manifest["format_version"] = FORMAT_VERSION


def _add_recipe(manifest: Json, spec: Json) -> None:
    """Its tables gain only the search for missing files, the rows that quotes hid, and the headings."""
    _, plain = _released_keys()["Spec"]["recipe"]
    spec |= {"recipe": deepcopy(plain), "fields": []}


def _add_judges(manifest: Json, spec: Json) -> None:
    """It gets the default judges. It learned a shop's cells as they were typed."""
    spec["judges"] = {}
    if "shop" in spec["recipe"]["layouts"]:
        spec["recipe"]["as_is"].append("escapes")


def _renew_judges(manifest: Json, spec: Json) -> None:
    """It names the default judges of its day, which stay only if it has copies of them."""
    copied = {name.split("/")[1] for name in manifest["sha256"] if name.startswith("judges/")}
    spec["judges"] = {role: name for role, name in spec["judges"].items() if role in copied}


def _keep_digests(manifest: Json, spec: Json) -> None:
    """Unfinished work is stored under digests of the model, as its release wrote that out.

    They go into the training record, which outlasts a calibration and a save. The model may be loaded in any dtype.
    """
    manifest["training"][EARLIER_DIGESTS] = {
        "journal": {dtype: _journal_digests(spec | {"dtype": dtype}) for dtype in get_args(Dtype)},
        "job": [fingerprint(manifest["sha256"]), fingerprint(_dumped(5, "Spec", spec))],
    }


def _make_every_target_a_field(manifest: Json, spec: Json) -> None:
    """A lone text was no field, and its lexicon had a key of its own.

    A model without a lexicon must state every fact, unless its inputs only set the tone.
    """
    lexicon = spec.pop("lexicon", None) or {"must_state": [] if spec["few_inputs"] else None}
    if not spec["fields"]:
        spec |= {"fields": [{"name": spec["target"], "kind": "text"}], "lexicons": {spec["target"]: lexicon}}
    for name in (field["name"] for field in spec["fields"] if field["kind"] == "text"):
        spec["lexicons"].setdefault(name, {"must_state": []})
    for each in spec["lexicons"].values():  # It also had sentences that go with some value, or have a slot for one.
        sentences = each.pop("formulas", {})
        each["standard"] = sorted(text for text, causes in sentences.items() if ["", ""] in causes and "<" not in text)


def _settle_leftovers(manifest: Json, spec: Json) -> None:
    """Without digests, which a calibration did not add either, its LM is known by a commit or by samples."""
    manifest.setdefault("digests", {})
    spec["task"] = None
    spec["lora_on_mixers"] = _has_lora_on_mixers(spec)
    _drop_switches(spec)
    _drop_switches(manifest["training"].get("settings", {}))


def _retire_judge_of_pictures(manifest: Json, spec: Json) -> None:
    """That of format 6 can no longer be loaded. Its copy is the one that does not say what it is of."""
    if spec["judges"].get("pictures", "").startswith("HuggingFaceTB/SmolVLM-256M-Instruct@"):
        del spec["judges"]["pictures"]
    if "judges/pictures/judge.txt" not in (digests := manifest["sha256"]):
        manifest["sha256"] = {name: digests[name] for name in digests if not name.startswith("judges/pictures/")}


def _drop_switches(settings: Json) -> None:
    """These only kept an earlier behaviour for the runs that had begun with it."""
    for name in ("whole_cue", "lora_experts"):
        settings.pop(name, None)


def _has_lora_on_mixers(settings: Json) -> bool:
    """Granite's mixers lost that adapter where the experts got theirs."""
    return bool(settings.get("lm_bits") or not settings.get("lora_experts"))


def _recognise_no_more(run: Json) -> None:
    run["settings"]["as_is"] = run["settings"].get("as_is", RECOGNISED_IN_5) + RECOGNISED_IN_6


def _turn_newer_defaults_off(run: Json) -> None:
    """A run goes on as it began. Its record may be older than its folder, which a later release may have saved."""
    newer = {"for_facts": False, "perceive": False, "lean": False, "as_is": RECOGNISED_IN_5 + RECOGNISED_IN_6}
    run["settings"] = settings = newer | run["settings"]
    frame = {} if settings.get("whole_cue") else {"lead": ""}
    run["begun"] = {"frame": frame, "lora_on_mixers": _has_lora_on_mixers(settings)}
    _drop_switches(settings)


def _stay_unrounded(run: Json) -> None:
    run["settings"].setdefault("quantize", "none")


def _keep_prompt_first(run: Json) -> None:
    """The user's words preceded each row, nothing followed it, and there were no examples."""
    frame: Json = {"prompt": run["settings"].get("prompt") or "", "request": "", "instruction": "", "examples": []}
    run.setdefault("begun", {}).setdefault("frame", {}).update(frame)


# The steps lead to the format of their key. These change a model's manifest, and the others a run's record.
MODEL_STEPS: dict[int, list[Callable[[Json, Json], None]]] = {
    5: [_add_recipe],
    6: [_add_judges],
    7: [_renew_judges],
    8: [_keep_digests, _make_every_target_a_field, _retire_judge_of_pictures, _settle_leftovers],
}
RUN_STEPS: dict[int, list[Callable[[Json], None]]] = {
    6: [_recognise_no_more],
    8: [_turn_newer_defaults_off],
    9: [_stay_unrounded],
    10: [_keep_prompt_first],
}


def migrated_stages(stages: list[Json]) -> list[Json]:
    """Up to format 7, a checkpoint's finished stage kept its synthetic rows as pairs of inputs and a text."""
    for stage in (stage for stage in stages if "pairs" in stage):
        pairs = stage.pop("pairs")
        examples = [{"inputs": inputs, "references": [text], "place": "a synthetic row"} for inputs, text in pairs]
        stage["examples"] = {"train": examples, "valid": None}
    return stages


def migrated_tensors(saved: Json, wanted: Json, towers: tuple[str, ...]) -> Json:
    """Early LoRA had unused matrices under the names `towers`, and none for experts. Zeros there change nothing."""
    experts = [name for name in wanted if ".lora_" in name and "experts" in name]
    zeros = {name: wanted[name].new_zeros(wanted[name].shape) for name in experts if name not in saved}
    return zeros | {name: tensor for name, tensor in saved.items() if not name.startswith(towers)}


# The rest of this file makes the keys under which earlier releases stored unfinished work.


def earlier_journal_keys(
    record: Json, dtype: str, weights: Sequence[Any], decoding: Settings, rows: Mapping[int, list], todo: Sequence[int]
) -> Iterator[tuple[int, str]]:
    """Yields the index and each earlier key of the `rows`. `todo` has the indices of all the rows to generate for."""
    if EARLIER_DIGESTS not in record:
        return
    specs = record[EARLIER_DIGESTS]["journal"][dtype]
    in_3, in_5, in_7 = (fingerprint([Digest(spec), *weights]) for spec in specs)
    settings = decoding.model_dump(mode="json", exclude_defaults=True)
    run = fingerprint([in_7, json.dumps(settings, sort_keys=True)])
    yield from ((index, f"{fingerprint([run, *row])}:{index}") for index, row in rows.items())
    for journal_version, version, model in ((1, 3, in_3), (2, 5, in_5)):
        run = fingerprint([journal_version, model, _dumped(version, "Decoding", settings, OPTIONAL_IN_JOURNALS)])
        for index, row in rows.items():
            yield index, fingerprint([run, bisect_left(todo, index) if journal_version == 1 else index, *row])


def _journal_digests(spec: Json) -> list[str]:
    """Returns a model's digest in the journals of the formats 3, 5 and 7."""
    unplaced = {key: value for key, value in spec.items() if key not in ("lm", "lm_revision", "lm_stamp")}
    dumps = [_dumped(version, "Spec", spec, OPTIONAL_IN_JOURNALS) for version in (3, 5)]
    return list(map(fingerprint, [*dumps, json.dumps(_as_in(0, "Spec", unplaced), sort_keys=True)]))


def earlier_job_digests(record: Json, only_missing: bool, *settings: Settings) -> Iterator[str]:
    """Yields the digest of a cluster's job that writes unchecked texts. It takes the decoding, running and reading."""

    def printed(each: Settings) -> str:
        values = _as_in(7, kind := type(each).__name__, each.model_dump(exclude_defaults=True))
        return f"{kind}({', '.join(f'{key}={value!r}' for key, value in values.items())})"

    if EARLIER_DIGESTS in record:
        decoding, running, reading = map(printed, settings)
        task = f"Generate(decoding={decoding}, only_missing={only_missing}, running={running})"
        yield fingerprint([*map(Digest, record[EARLIER_DIGESTS]["job"]), task, reading])


@cache
def _released_keys() -> dict[str, Json]:
    """For each class of format 7, its keys in order. Each has the format that first wrote it, and its default."""
    return json.loads((files("graftlm.storage") / "released.json").read_bytes())


def _dumped(version: int, kind: str, values: Json, optional: Collection[str] = ()) -> str:
    return TypeAdapter(Json).dump_json(_as_in(version, kind, values, optional)).decode()


def _as_in(version: int, kind: str, values: Json, optional: Collection[str] = ()) -> Json:
    """Returns the values with all keys of that format. A later or `optional` key is there only off its default."""
    keys, inner = _released_keys()[kind], partial(_as_in, version, optional=optional)
    whole = {key: default for key, (_, default) in keys.items()} | values
    later = [key for key, (since, _) in keys.items() if since > version or key in optional]
    unwritten = [key for key in later if whole[key] == keys[key][1]]
    shaped = {key: value for key, value in whole.items() if key not in (*unwritten, "judges", "calibrations")}
    if version and "as_is" in shaped:
        shaped["as_is"] = [name for name in shaped["as_is"] if name in RECOGNISED_IN_5]
    for key, value in shaped.items() if kind == "Spec" else ():
        if key in ("frame", "decoding", "lexicon", "recipe") and value:
            shaped[key] = inner(key.title(), value)
        elif key in ("columns", "fields"):
            shaped[key] = [inner("Field" if key == "fields" else "ColumnSpec", item) for item in value]
        elif key == "lexicons":
            shaped[key] = {name: inner("Lexicon", item) for name, item in value.items()}
    return shaped
