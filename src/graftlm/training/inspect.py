"""What training would make of a table, and what it would cost. It loads the LM's config and no weights."""

import time
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np
import psutil
import torch
from transformers import AutoConfig, AutoModel

from graftlm.config.settings import TrainSettings
from graftlm.core.hardware import choose_device
from graftlm.core.messages import first_line, shorten, warn
from graftlm.core.pretrained import Reference, Unavailable, hushed
from graftlm.core.views import FITTED_ROWS, chained, sample
from graftlm.data.examples import inputs_of, keys_of
from graftlm.data.targets import has_html
from graftlm.decoding.scoring import CHUNK_LOGITS
from graftlm.lm import families
from graftlm.methods.base import Method, Train
from graftlm.model.columns import filled
from graftlm.storage.export import why_not_exportable
from graftlm.training.dataset import Dataset, read_dataset
from graftlm.training.plan import Plan, make_plan

SHOWN_VALUES = 8
SHOWN_BROKEN = 20
_UNSHOWN = ("kind", "reason", "slots", "encoder_tokens")

# These are for the estimate of time and memory.
EFFICIENCY = 0.7  # A whole model reaches this share of the speed of one matrix product.
PASSES_OF_AN_UPDATE = 10  # AdamW, clipping and new gradients read or write each trained weight this often.
LAUNCH_SECONDS = 2e-3  # Python's time for one layer's forward and backward pass. It bounds a small model on a GPU.
KEPT_FLOATS = 28  # The backward pass keeps this many times the LM's width, for each token and layer.
PACKED_BYTES = 0.52  # The size of a weight in 4 bits, with its share of the scales.
BASE_BYTES = 0.7e9  # The memory of Python, the libraries and their workspaces.


def inspect_table(data: Any, valid: Any, settings: TrainSettings, options: Method.Options) -> dict[str, Any]:
    device = choose_device(settings.device)
    dataset = read_dataset(data, valid, settings, lenient=True)
    labelled, inputs = dataset.labelled, _inputs(dataset)
    rows = np.fromiter((hash((example.key, *example.references)) for example in labelled.examples), np.int64)
    texts, distinct = np.unique(rows), len(np.unique(keys_of(labelled.examples)))
    report = {
        "rows": labelled.rows,
        "target": dataset.schema.target,
        "inputs": inputs,
        "left_out": dataset.schema.left_out,
        "usable_rows": len(labelled.examples),
        "blank_targets": labelled.blank,
        "html_targets": sum(any(map(has_html, example.references)) for example in labelled.examples),
        "broken": [asdict(cell) for cell in labelled.broken],
        "duplicates": {"rows": len(labelled.examples) - len(texts), "inputs": len(labelled.examples) - distinct},
        **dict.fromkeys(("tokens", "training", "estimate", "export")),
    }
    if not labelled.examples:
        return report
    try:
        plan = make_plan(dataset, settings, options)
    except Unavailable as error:
        if "lm" in settings.model_fields_set:
            raise
        warn(f"Lengths in tokens and the estimate are left out. {error}")
        return report
    width = plan.method_spec.vector_width or families.embedding_width(plan.lm_config)
    some = sample(inputs_of(labelled.examples), FITTED_ROWS)
    for name, counts in dataset.columns.measure_vector_counts(some, width, device).items():
        inputs[name]["slots"] = round(float(np.mean(counts)), 2)
    return report | {
        "tokens": _tokens(plan),
        "training": {
            **{key: getattr(plan.spec, key) for key in ("lm", "method", "tune")},
            **{"train_rows": len(plan.train), "valid_rows": len(plan.valid)},
            **{key: getattr(plan.schedule, key) for key in ("batch_size", "steps", "epochs")},
        },
        "export": _export(plan),
        "estimate": estimate(plan, list(inputs.values()), device),
    }


def _export(plan: Plan) -> dict[str, Any]:
    why_not = partial(why_not_exportable, plan.spec, plan.method_spec, plan.dataset.columns)
    reason = why_not(as_text=True)
    return {"possible": reason is None, "needs_as_text": bool(why_not()) and not reason, "reason": reason}


def _inputs(dataset: Dataset) -> dict[str, dict[str, Any]]:
    rows = inputs_of(dataset.labelled.examples)
    described = {}
    for spec, encoder in dataset.columns:
        values = filled(spec.name, rows)
        facts = encoder.describe(values) if values else {}
        if values and (count := encoder.expected_vector_count(values)) is not None:
            facts = facts | {"slots": count}
        kind, reason = dataset.schema.inputs[spec.name]
        described[spec.name] = {"kind": kind, "reason": reason, "empty": len(rows) - len(values)} | facts
    return described


def _tokens(plan: Plan) -> dict[str, Any]:
    """Returns the lengths before any cut, without the prompt, the cue and the end token."""
    template, to_text = plan.train.preprocessor.template, plan.dataset.columns.to_text
    sources, targets, cut = array("i"), array("i"), [0, 0]
    for item in chained(plan.train, plan.valid):
        whole = len(template.source(to_text(item.example.inputs))[0]) if item.source_cut else item.source_length
        sources.append(whole - template.overhead)
        for text, ids in zip(item.example.references, item.targets, strict=True):
            targets.append(len(template.target(text)) if item.targets_cut else len(ids) - 1)
        cut = [cut[0] + item.source_cut, cut[1] + bool(item.targets_cut)]
    return {
        "source": _lengths(sources, plan.spec.max_source_tokens, cut[0]),
        "target": _lengths(targets, plan.spec.max_target_tokens, cut[1]),
    }


def _lengths(lengths: Sequence[int], limit: int, cut_rows: int) -> dict[str, int]:
    ordered = np.sort(lengths)
    summary = {"min": int(ordered[0]), "median": int(ordered[len(ordered) // 2]), "max": int(ordered[-1])}
    return summary | {"limit": limit, "cut_rows": cut_rows}


def summarise(report: dict[str, Any]) -> str:
    """Returns the report as lines for a person to read."""
    lines = [f"{report['rows']} rows, {report['usable_rows']} of them usable. Target: {report['target']}", "", "Inputs"]
    for name, column in report["inputs"].items():
        lines.append(f"  {name}: {column['kind']} ({column['reason']})")
        facts = {key: value for key, value in column.items() if key not in _UNSHOWN and (value or key != "empty")}
        lines += [f"      {key.replace('_', ' ')}: {_format_fact(value)}" for key, value in facts.items()]
    lines += [f"  {name}: left out, since {reason}" for name, reason in report["left_out"].items()]
    lines += ["", "Rows", *(f"  {line}" for line in _findings(report))]
    if tokens := report["tokens"]:
        lines += ["", "Tokens"]
        for part, lengths in tokens.items():
            cut = f"{lengths['cut_rows']} row(s)" if lengths["cut_rows"] else "no row"
            spread = "{min} to {max}, median {median}".format(**lengths)
            lines.append(f"  {part}: {spread}; {cut} would be cut at {lengths['limit']}")
        lines += ["", "Training", *(f"  {line}" for line in _training(report["training"], report["estimate"]))]
        lines.append(f"  {_format_export(report['export'])}")
    return "\n".join(lines)


def _format_export(export: dict[str, Any]) -> str:
    if not export["possible"]:
        return f"The model cannot be exported: {export['reason']}."
    return f"The model can be exported to other engines{', if it is trained with --as-text' * export['needs_as_text']}."


def _findings(report: dict[str, Any]) -> list[str]:
    duplicates = report["duplicates"]
    counts = {
        "have a blank target, and are skipped": report["blank_targets"],
        "repeat an earlier row": duplicates["rows"],
        "repeat an earlier row's inputs with another target": duplicates["inputs"] - duplicates["rows"],
        "have HTML in the target, which --strip-html removes": report["html_targets"],
        "are broken; mend them, or add --skip-broken:": len({cell["row"] for cell in report["broken"]}),
    }
    found = [f"{count} {what}" for what, count in counts.items() if count]
    found += [f"  {cell['message']}" for cell in report["broken"][:SHOWN_BROKEN]]
    if (more := len(report["broken"]) - SHOWN_BROKEN) > 0:
        found.append(f"  and {more} more cells, which --json lists")
    return found or ["No blank, repeated or broken ones."]


def _training(plan: dict[str, Any], estimate: dict[str, Any]) -> list[str]:
    minutes = estimate["minutes"]
    duration = f"{minutes} min" if minutes < 120 else f"{round(minutes / 60)} hours"
    lines = [
        f"{plan['method']} on {plan['lm']}, tune {plan['tune']}",
        f"{plan['train_rows']} training and {plan['valid_rows']} validation rows; "
        f"{plan['steps']} steps of {plan['batch_size']} ({plan['epochs']:.3g} epochs)",
        f"About {duration} on {estimate['device']}, and {estimate['memory_gb']} GB of its "
        f"{estimate['device_memory_gb']} GB of memory",
    ]
    if estimate["memory_gb"] > estimate["device_memory_gb"]:
        lines.append("That does not fit. Try --tune lora, --set gradient_checkpointing=true, or a smaller --lm.")
    return lines


def _format_fact(value: Any) -> str:
    if isinstance(value, dict) and value.keys() == {"min", "mean", "max"}:
        return f"{value['min']}" if value["min"] == value["max"] else "{min} to {max}, mean {mean}".format(**value)
    if isinstance(value, list):
        more = f" and {len(value) - SHOWN_VALUES} more" if len(value) > SHOWN_VALUES else ""
        return ", ".join(shorten(str(item), 30) for item in value[:SHOWN_VALUES]) + more
    return str(value)


@dataclass(frozen=True)
class Size:
    """A model's shape. All fields but `layers` and `width` count parameters."""

    lm: int
    blocks: int
    head: int
    new: int
    trained: int
    layers: int
    width: int


def estimate(plan: Plan, columns: Sequence[Mapping[str, Any]], device: torch.device) -> dict[str, Any]:
    """Estimates time and memory, by counting operations and timing this machine for a moment.

    `columns` are the encoders' descriptions. Their outputs are taken not to be cached yet.
    """
    size = _size(plan)
    pretrained = [facts for facts in columns if "encoder_tokens" in facts]
    encoders = [(_encoder_size(facts["model"]), facts["encoder_tokens"]) for facts in pretrained]
    speed, bandwidth = _speeds(device, plan.compute_dtype(device))
    flops = _flops(plan, size) + sum(2 * parameters * tokens for parameters, tokens in encoders)
    updates = _steps(plan) * (4 * size.trained * PASSES_OF_AN_UPDATE / bandwidth + 2 * size.layers * LAUNCH_SECONDS)
    memory = _memory(plan, size, device) + 4 * sum(parameters for parameters, _ in encoders)
    total = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total
    return {
        "device": str(device),
        "minutes": max(1, round(float(f"{(flops / (EFFICIENCY * speed) + updates) / 60:.2g}"))),
        "memory_gb": round(memory / 1e9, 1),
        "device_memory_gb": round(total / 1e9, 1),
    }


def _size(plan: Plan) -> Size:
    config = plan.lm_config.get_text_config()
    lm, embedding = families.count_parameters(plan.lm_config)
    layers, width = config.num_hidden_layers, embedding // config.vocab_size
    blocks = lm - embedding * (1 if getattr(config, "tie_word_embeddings", True) else 2)
    kv_heads = getattr(config, "num_key_value_heads", None)
    group_size = getattr(config, "num_attention_heads", 1) // kv_heads if kv_heads else 1
    has_vectors = plan.dataset.columns.projecting or plan.spec.tune == "frozen"
    new = 2 * layers * width**2 // max(1, group_size) if has_vectors else 0
    tuned = {"full": lm, "lora": 16 * plan.settings.lora_rank * layers * width, "frozen": 0}[plan.spec.tune]
    if plan.method_spec.scratch_width is not None:  # A new model from scratch does the work instead of the LM.
        layers, width = 2 * plan.spec.method_options["layers"], plan.method_spec.scratch_width or width
        blocks, embedding = 14 * layers * width**2, config.vocab_size * width
        new = blocks + embedding
        return Size(lm, blocks + tuned, embedding, new, new + tuned, layers, width)
    return Size(lm, blocks, embedding, new, tuned + new, layers, width)


def _steps(plan: Plan) -> int:
    return plan.schedule.steps * sum(isinstance(stage, Train) for stage in plan.method_spec.stages)


def _flops(plan: Plan, size: Size) -> float:
    """A weight costs 2 operations a token forward, 2 to pass the gradient back, and 2 more for its own."""
    read = min(1, (plan.spec.method_options.get("source_layers") or size.layers) / size.layers)
    lengths, target = plan.train.sample_lengths(), float(plan.train.target_lengths.mean())
    source = float(lengths.mean()) - target
    forward = 2 * (size.blocks * (read * source + target) + size.head * target)
    schedule, valid = plan.schedule, sum(len(item.targets) for item in plan.valid)
    trained = min(schedule.batch_size, len(lengths)) * _steps(plan) * (3 if size.trained >= size.blocks else 2)
    validated = valid * _steps(plan) / schedule.validate_every
    passes = 1 + len(plan.spec.columns) + 2 * plan.spec.decoding.beams
    scored_at_end = min(valid or len(lengths), plan.settings.summary_rows) * passes
    return forward * (trained + validated + scored_at_end)


def _memory(plan: Plan, size: Size, device: torch.device) -> float:
    copies = 3 if device.type == "cuda" else 4  # Gradients, two moments, and on a CPU also the best weights.
    packed = size.blocks if plan.spec.lm_bits else 0
    lm = plan.lm_dtype(device).itemsize * (size.lm - packed) + PACKED_BYTES * packed
    weights = lm + 4 * size.new + 4 * copies * size.trained
    longest = int(plan.train.sample_lengths().max())
    tokens = max(longest, min(plan.micro_batch_tokens(device), plan.schedule.batch_size * longest))
    kept = size.layers + KEPT_FLOATS if plan.settings.gradient_checkpointing else size.layers * KEPT_FLOATS
    logits = min(CHUNK_LOGITS, tokens * size.head // size.width)
    return BASE_BYTES + weights + plan.compute_dtype(device).itemsize * tokens * size.width * kept + 4 * 4 * logits


def _encoder_size(name: str) -> int:
    """Returns how many parameters a pretrained encoder runs, or 0 if that cannot be found out."""
    try:
        config = Reference(name).load(AutoConfig)
        with torch.device("meta"), hushed():
            model = AutoModel.from_config(getattr(config, "vision_config", config))
    except ValueError as error:
        warn(f"The estimate leaves out an encoder. {first_line(error)}")
        return 0
    model = model.get_encoder() if getattr(config, "is_encoder_decoder", False) else model
    return model.num_parameters(exclude_embeddings=True)


def _speeds(device: torch.device, dtype: torch.dtype) -> tuple[float, float]:
    """Measures the operations a second in matrix products, and the bytes a second in memory."""
    side = 4096 if device.type == "cuda" else 768
    matrix, block = torch.ones(side, side, dtype=dtype, device=device), torch.ones(1 << 24, device=device)
    return 2 * side**3 / _seconds(lambda: matrix @ matrix), 8 * len(block) / _seconds(lambda: block.add_(1))


def _seconds(operation: Callable[[], torch.Tensor]) -> float:
    times = []
    for _ in range(8):
        start = time.perf_counter()
        operation().flatten()[0].item()  # Reading a value waits for the device.
        times.append(time.perf_counter() - start)
    return min(times)
