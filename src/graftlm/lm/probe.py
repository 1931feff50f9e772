"""Loads an LM and checks with real calls what can be done with it. Some families fail silently otherwise."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from graftlm.config.settings import Rounding
from graftlm.core.encoded import length_mask
from graftlm.core.errors import ModelError, SettingError, first_line
from graftlm.core.hardware import is_out_of_memory
from graftlm.core.pretrained import Reference, hushed
from graftlm.lm import families, seam
from graftlm.lm.causal import LanguageModel
from graftlm.lm.incremental import LibraryCacheDecoder, Prefill, SeamDecoder
from graftlm.lm.media import with_media
from graftlm.lm.memory import require_room
from graftlm.lm.plain import Outline
from graftlm.lm.recurrent import Recurrence, find_mixers
from graftlm.lm.rounded.weights import Encode
from graftlm.lm.towers import Tower, to_model

LENGTHS = (7, 5)  # There are two rows, so that padding is tried too.
TAIL = 2  # This many of each row's last tokens play the target.


def load_lm(
    reference: Reference,
    vocabulary_size: int,
    dtype: torch.dtype,
    device: torch.device,
    embeddings: bool,
    bits: int | None = None,
    tower: Tower | None = None,
    rounding: tuple[Rounding, Encode] | None = None,
) -> LanguageModel:
    """Returns the LM, frozen. Its `seam_fault` is None if the seam works with it, and else the reason why not.

    `embeddings` says that the caller will give it vectors in place of tokens, and `tower` that it will read media.
    `rounding` has the form of its matrices, and the tokenizer with which a sample text is read to round them.
    """
    config, (form, encode) = families.load_config(reference), rounding or (None, None)
    size = 0 if isinstance(reference, Outline) else require_room(reference.name, config, device, dtype, bits, form)
    lm = LanguageModel(reference, vocabulary_size, dtype, device, bits, tower is not None, encode)
    lm.shape, lm.weight_bytes = families.shape_of(config), size
    with torch.no_grad(), hushed():
        probe, media_probe = Probe(lm), tower and MediaProbe(lm, tower)
        head_fault = _fault_of(probe.try_head)
        lm.separate_head = not head_fault
        lm.seam_fault = families.seam_obstacle(lm.model.config) or head_fault or _fault_of(probe.try_seam)
        if media_probe and (fault := lm.seam_fault or media_probe.fault()):
            raise ModelError(
                f"{reference.name} cannot read {media_probe.tower.sense} inputs through its own tower: {fault}.",
                f"Add --set kinds.{media_probe.tower.sense}.read=false to give them an encoder instead.",
            )
        if lm.seam_fault:
            lm.model.set_attn_implementation(families.attention_setting(lm.model.config, "eager"))
            lm.recurrence, lm.cache_argument = None, probe.cache_argument()
        if (embeddings or lm.seam_fault) and (fault := _fault_of(probe.try_embeddings)):
            fix = "Use --method psa or another --lm"
            fix += "." if device.type == "cpu" else ", or --device cpu if the fault is with the GPU."
            raise ModelError(f"Giving {reference.name} vectors in place of tokens did not work: {fault}.", fix)
    if form:
        lm.round_to(form)
    return lm


def _fault_of(trial: Callable[[], str | None]) -> str | None:
    """Returns what a trial found wrong. An error is quoted, since it may be the machine's as well as the LM's."""
    try:
        return trial()
    except seam.NotReached:
        return "its layers do not pass extra arguments on to the attention function"
    except Exception as error:  # An unknown family can fail in any way.
        if is_out_of_memory(error) or isinstance(error, torch.AcceleratorError):
            raise
        return f"a trial call failed ({first_line(error)})"


def refusal(name: str, config: Any, method: str, reason: str) -> SettingError:
    fault = f"{name} ({config.model_type}) cannot be used with the method {method}: {reason}."
    return SettingError(fault, "Use --method prefix, which works with any causal LM.")


def _agree(lm: LanguageModel, hidden: Tensor, expected: Tensor, text: Tensor) -> bool:
    """A wrong answer errs by about as much as one place of the logits `text` differs from the next."""
    logits = lm.logits(hidden).float()
    if logits.shape != expected.shape:
        return False
    error = (logits.log_softmax(-1) - expected.log_softmax(-1)).abs().mean()
    unrelated = text.log_softmax(-1).diff(dim=0).abs().mean()
    # Half precision rounds large logits (GPT-2's are near -100) more coarsely than their spread suggests.
    rounding = 4 * torch.finfo(lm.dtype).eps * expected.abs().max()
    return bool(error <= 1e-3 * expected.std(-1).mean() + min(rounding, unrelated / 3))


class MediaProbe:
    """Compares reading a made-up picture or sound as slots with the model's own logits for it."""

    def __init__(self, lm: LanguageModel, tower: Tower) -> None:
        self.lm, (self.tower, arguments) = lm, tower.trial()
        text = tower.tokenizer.encode("a b c d e f")
        self.ids, self.tail = [text[0], *arguments["input_ids"][0].tolist(), text[1]], text[2:]
        self.percept = self.tower.percept(self.tower.features(lm.model, arguments))
        ids = torch.tensor([self.ids + self.tail])
        whole = arguments | {"input_ids": ids} | self.tower.token_types(ids)
        logits = lm.model(**to_model(whole, lm.model), use_cache=False).logits
        self.expected = logits[0, -len(self.tail) :, : lm.vocabulary_size].float()

    def fault(self) -> str | None:
        lm = self.lm
        ids, tail = (torch.tensor([part], device=lm.device) for part in (self.ids, self.tail))
        embeddings, layout = with_media([self.ids], lm.embed(ids), [[self.percept]])
        hidden = lm(tail, tail >= 0, Prefill(lm)(lm, embeddings, ids >= 0, media=layout))
        agrees = _agree(lm, hidden, self.expected, self.expected)
        return None if agrees else "in a trial, that did not give the model's own logits"


class Probe:
    """Compares our ways of calling the LM with its own logits for each row alone."""

    def __init__(self, lm: LanguageModel) -> None:
        self.lm = lm
        generator = torch.Generator().manual_seed(0)
        self.ids = torch.randint(lm.vocabulary_size, (len(LENGTHS), max(LENGTHS)), generator=generator).to(lm.device)
        self.mask = length_mask(LENGTHS, lm.device)
        self.rows = [row[:length] for row, length in zip(self.ids, LENGTHS, strict=True)]
        outputs = [lm.model(input_ids=row[None], use_cache=False) for row in self.rows]
        self.expected = [output.logits[0, :, : lm.vocabulary_size].float() for output in outputs]
        if not all(logits.isfinite().all() for logits in self.expected):
            raise ModelError(
                f"{lm.reference.name} gives infinite or NaN logits in {lm.dtype}.", "Set dtype to float32."
            )
        self.head_mask = self.mask[:, TAIL:]  # The mask of the rows without their tails.
        self.tails = torch.stack([row[-TAIL:] for row in self.rows])

    def agrees(self, hidden: Tensor, positions: slice = slice(None)) -> bool:
        expected = torch.cat([logits[positions] for logits in self.expected])
        return _agree(self.lm, hidden, expected, self.expected[0])

    def try_head(self) -> str | None:
        """This fails if the LM has no backbone, or if its head has more layers than one matrix."""
        agrees = self.agrees(self.lm(self.ids, self.mask))
        return None if agrees else "its output layer cannot be run apart from its blocks"

    def try_embeddings(self) -> str | None:
        # Gemma 4 looks each vector up among its token embeddings, and fails on any other vector.
        self.lm(self.lm.embed(self.ids[:1, :1]) / 2, self.mask[:1, :1])
        return None if self.agrees(self.lm(self.lm.embed(self.ids), self.mask)) else "its logits change"

    def try_seam(self) -> str | None:
        lm = self.lm
        seam.install(lm.model)
        lm.windows = families.windows(lm.model.config)
        seam.add_mixer_hooks(mixers := find_mixers(lm.backbone))
        record: dict[int, tuple[Tensor, Tensor]] = {}
        graft = lm.forward_context(self.mask, record=record)
        hidden = seam.run(lm.backbone, self.ids, graft)[0]
        attending = [module.layer_idx for module in graft.visited.values()]
        if not attending or (attending != list(range(lm.layers)) and not mixers):
            return "not every layer calls the attention function"
        if not self.agrees(hidden):
            return "its logits change under graftlm's attention function"
        lm.slot_shapes = [(key.shape[1], key.shape[3], value.shape[3]) for key, value in record.values()]
        paths = {module: path for path, module in lm.backbone.named_modules()}
        lm.attention_paths = [paths[module] for module in graft.visited.values()]
        lm.blocks_path = lm.attention_paths[0].rpartition(f".{attending[0]}.")[0]
        if mixers:
            lm.recurrence = Recurrence(mixers, lm.text_config, graft.mixer_inputs[0][:1, :1])
            for index, module in enumerate(graft.visited.values()):
                vars(module)["graft_index"] = index
        if hasattr(lm.text_config, "altup_num_inputs"):  # Gemma 3n
            lm.why_no_hooks = "its blocks pass several states on"
        source_kv = Prefill(lm)(lm, self.ids[:, :-TAIL], self.head_mask)
        outputs: list[Any] = []
        with lm.blocks[0].register_forward_hook(lambda block, arguments, output: outputs.append(output)):
            whole = seam.run(lm.backbone, self.tails, lm.forward_context(self.tails >= 0, source_kv))[0]
        lm.blocks_give_tuples = isinstance(outputs[0], tuple)
        stepped = SeamDecoder(lm, source_kv, self.tails[:, :-1], 1)
        stepped.step(self.tails[:, -1])
        if not (self.agrees(whole, slice(-TAIL, None)) and self.agrees(stepped.hidden, slice(-1, None))):
            return "a source passed as keys and values does not give the logits of the joined text"
        return None

    def cache_argument(self) -> str | None:
        """Returns the name under which the LM takes its own cache, if that is right for padded and reordered rows."""
        lm = self.lm
        parameters = inspect.signature(lm.backbone.forward).parameters
        lm.cache_argument = next((n for n in ("cache_params", "cache", "past_key_values") if n in parameters), None)
        with contextlib.suppress(Exception):  # Any failure means decoding without a cache.
            rows = LibraryCacheDecoder(lm, lm.embed(self.ids[:, :-TAIL]).flip(0), self.head_mask.flip(0))
            rows.select(torch.tensor([[1, 1], [0, 0]], device=lm.device))
            for tokens in self.tails.repeat_interleave(2, 0).T:
                rows.step(tokens)
            if self.agrees(rows.hidden[::2], slice(-1, None)):
                return lm.cache_argument
        return None
