"""A pretrained causal LM behind the few calls that methods need, exact or rounded."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig

from graftlm.config.settings import Rounding, Tune
from graftlm.core.errors import ModelError, ResourceError, SettingError
from graftlm.core.networks import Pretrained
from graftlm.core.pretrained import Reference
from graftlm.lm import families, packed, seam
from graftlm.lm.kv_cache import Activations, SourceKV
from graftlm.lm.lora import LoraLinear, add_lora, import_bitsandbytes, untrained_adapters
from graftlm.lm.plain import PlainWeights
from graftlm.lm.recurrent import Recurrence
from graftlm.lm.rounded.weights import Encode, RoundedWeights
from graftlm.lm.stored import StoredWeights


def four_bit_options(config: Any, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    """Returns the options of `from_pretrained` for an LM in 4 bits. Some LMs are published in 4 bits already."""
    if not import_bitsandbytes():
        raise ResourceError("An LM in 4 bits needs bitsandbytes.", "Run `pip install bitsandbytes`.")
    bits = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    quantization = {} if hasattr(config, "quantization_config") else {"quantization_config": bits}
    return {"device_map": {"": device}, **quantization}


@contextmanager
def frozen(weights: Iterable[Tensor]) -> Iterator[None]:
    """Turns off the weights' gradients for a while."""
    trained = [weight for weight in weights if weight.requires_grad]
    for weight in trained:
        weight.requires_grad_(False)
    try:
        yield
    finally:
        for weight in trained:
            weight.requires_grad_(True)


class LanguageModel(Pretrained):
    """A causal LM from transformers. Load it with `probe.load_lm`, which fills in what only a real call can show."""

    shape: families.LMShape
    weight_bytes: float

    def __init__(
        self,
        reference: Reference,
        vocabulary_size: int,
        dtype: torch.dtype,
        device: torch.device,
        bits: int | None,
        with_tower: bool = False,
        encode: Encode | None = None,
    ) -> None:
        """With the tokenizer's `encode`, its matrices stay in their files, to be rounded by `round_to`."""
        super().__init__()
        config = families.load_config(reference)
        if encode:  # In the files' own type, transformers only maps the weights.
            config.dtype = config.get_text_config().dtype = None
        options = {"dtype": "auto" if encode else dtype, **(four_bit_options(config, dtype, device) if bits else {})}
        # Eager attention is every family's definition, which the probe compares against.
        options |= {"attn_implementation": families.attention_setting(config, "eager"), "output_loading_info": True}
        self.auto_class, self.stamp = families.auto_class(config, with_tower), reference.stamp()
        self.model, report = reference.load_model(self.auto_class, config, **options)
        self.quantize: Rounding | None = None  # The form of its matrices, if they were rounded at loading.
        self.bits, decoder = bits, families.text_decoder(self.model)
        self.decoder_path = next(path for path, module in self.model.named_modules() if module is decoder)
        for module in self.model.to(device).modules():
            # On some CPUs, bitsandbytes would repack a matrix into a form that passes no gradients back.
            if hasattr(module, "support_avx512bf16_for_cpu"):
                vars(module)["support_avx512bf16_for_cpu"] = False
        if missing := sorted(report["missing_keys"]):
            raise ModelError(f"{reference.name} lacks the weights {', '.join(missing[:3])}.", "Get a whole copy of it.")
        self.asked_dtype = dtype  # What `dtype` would be without rounding.
        self.rounded = RoundedWeights(self.model, decoder, reference, encode) if encode else None
        rows, self.width = self.model.get_input_embeddings().weight.shape
        self.reference, self.tuned, self.tuning = reference, False, "frozen"
        self.vocabulary_size = min(vocabulary_size, rows)  # Rows beyond the tokenizer's are padding.
        self.text_config = self.model.config.get_text_config()
        self.context = families.context_length(config)
        self.seam_fault: str | None = "it was not probed"
        self.windows: list[int | None] = []
        self.slot_shapes: list[tuple[int, int, int]] = []  # Each attention layer's key heads and two widths.
        self.recurrence: Recurrence | None = None  # A hybrid's recurrent layers, if the seam works with it.
        self.why_no_hooks: str | None = None  # Why a method cannot add to each block's states, if it cannot.
        self.blocks_path = families.blocks_path(self.backbone, self.layers)
        self.attention_paths: list[str] = []  # Where each layer's attention module is in the backbone.
        self.blocks_give_tuples = False
        self.separate_head = True  # Whether the output layer can be run apart from the backbone.
        self.cache_argument: str | None = None  # The name under which the LM takes its own cache, if we use that.
        self.hooked = False  # Grafts that share the LM must not add the hooks twice.
        self.requires_grad_(False).eval()

    @property
    def backbone(self) -> nn.Module:
        return self.model.get_submodule(self.decoder_path)

    @property
    def body(self) -> nn.Module:
        """The module whose first output `logits` takes."""
        return self.backbone if self.separate_head else self.model

    @property
    def blocks(self) -> nn.ModuleList:
        return self.backbone.get_submodule(self.blocks_path)  # type: ignore[return-value]

    @property
    def is_sharded(self) -> bool:
        """Whether FSDP holds its blocks, so that every process must run it equally often."""
        return bool(self.blocks_path) and any(hasattr(block, "unshard") for block in self.blocks)

    @property
    def layers(self) -> int:
        return self.text_config.num_hidden_layers

    @property
    def device(self) -> torch.device:
        return self.model.get_input_embeddings().weight.device

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.rounded else self.model.get_input_embeddings().weight.dtype

    def round_to(self, form: Rounding | None) -> None:
        """With None, each product reads the LM's files, which is exact and slow. Earlier kernels keep their form."""
        assert self.rounded
        with ExitStack() as undo:
            # Every model on this LM shares the rounded matrices, so they must not depend on this one's LoRA.
            for module in self.eval().modules():
                if isinstance(module, LoraLinear):
                    undo.callback(setattr, module, "is_enabled", module.is_enabled)
                    module.is_enabled = False
            self.rounded.use(form, lambda ids: self(ids, ids >= 0))
        self.quantize = form

    def embed(self, ids: Tensor) -> Tensor:
        """Returns the embeddings of token ids. Embeddings are returned as they are."""
        return ids if torch.is_floating_point(ids) else self.model.get_input_embeddings()(ids)

    def forward_context(
        self, mask: Tensor, source_kv: SourceKV | None = None, count: int | None = None, **options: Any
    ) -> seam.ForwardContext:
        """Describes a pass over right-padded tokens. Each row's positions follow those of its source.

        `count` is the number of real tokens. If it is given, the host does not wait for the device.
        """
        positions = torch.arange(mask.shape[1], device=mask.device).expand(mask.shape)
        if source_kv is not None:
            positions = positions + source_kv.read_lengths[:, None]
        count = int(mask.sum()) if count is None else count
        places = (~mask).flatten().int().argsort(stable=True)[:count]
        graft = seam.ForwardContext(positions, self.windows, source_kv, packed=places, **options)
        dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else self.dtype
        is_watched, is_grouped = graft.activations.attention_mode, graft.media and graft.media.groups is not None
        is_apart = source_kv and (source_kv.cross or source_kv.contexts)
        if not (is_watched or is_grouped or is_apart) and packed.is_exact(mask.device, dtype):
            graft.layout = packed.PackedLayout(mask, count, source_kv.mask if source_kv else None, dtype)
        return graft

    def forward(
        self,
        inputs: Tensor,
        mask: Tensor,
        source_kv: SourceKV | None = None,
        activations: Activations | None = None,
        count: int | None = None,
    ) -> Tensor:
        """Returns the hidden states [M, D] at the real positions of right-padded token ids or embeddings."""
        if self.seam_fault is None:
            graft = self.forward_context(mask, source_kv, count, activations=activations)
            return seam.run(self.backbone, inputs, graft)[0]
        assert source_kv is None
        return self.body(**seam.as_argument(inputs), attention_mask=mask.long(), use_cache=False)[0][mask]

    def logits(self, hidden: Tensor) -> Tensor:
        if self.separate_head:
            hidden = families.finish_logits(self.text_config, self.model.get_output_embeddings()(hidden))
        return hidden[..., : self.vocabulary_size]

    def add_hooks(self) -> None:
        if not self.hooked:
            seam.add_hooks(self.blocks, [self.backbone.get_submodule(path) for path in self.attention_paths])
        self.hooked = True

    def by_depth(self) -> list[tuple[nn.Module, int]]:
        """Returns each block with its layer number, and each embedding table with -1."""
        tables = [module for module in self.backbone.modules() if isinstance(module, nn.Embedding)]
        blocks = list(self.blocks) if self.blocks_path else []
        return [*((table, -1) for table in tables), *((block, layer) for layer, block in enumerate(blocks))]

    @property
    def tower_modules(self) -> list[nn.Module]:
        """The parts of a multimodal LM beside its text decoder and head. They never train."""
        if not families.is_wrapped(self.model.config):
            return []
        text = (self.model.get_decoder(), self.model.get_output_embeddings(), self.model.base_model)
        return [part for part in {*self.model.children(), *self.model.base_model.children()} if part not in text]

    def tune(self, tuning: Tune, lora_rank: int, lora_on_mixers: bool = False) -> None:
        quantizer, tuning = getattr(self.model, "hf_quantizer", None), "frozen" if tuning == "none" else tuning
        if quantizer and (not quantizer.is_trainable or tuning == "full") and not self.bits and tuning != "frozen":
            fault = f"{self.reference.name} is published in a rounded form that cannot take {tuning} tuning."
            raise SettingError(fault, "Give --lm its unrounded version.")
        self.tuning, self.tuned = tuning, tuning == "full"
        self.requires_grad_(self.tuned)
        for part in self.tower_modules:
            part.requires_grad_(False)
        if tuning == "lora":
            decoder = self.model.get_decoder() if self.tower_modules else self.model
            add_lora(self.model, decoder, self.reference.name, lora_rank, not self.bits, lora_on_mixers)

    @contextmanager
    def only_upper_layers(self, count: int | None) -> Iterator[None]:
        """Meanwhile the embeddings and the lower blocks are frozen, and their untrained LoRA matrices do not run."""
        first = self.layers - count if count and self.blocks_path else 0
        lower = [module for module, layer in self.by_depth() if layer < first] if first > 0 else []
        idle = [adapter for module in lower for adapter in untrained_adapters(module)]
        with frozen(weight for module in lower for weight in module.parameters()), ExitStack() as undo:
            for adapter in idle:
                adapter.enable_adapters(False)
                undo.callback(adapter.enable_adapters, True)
            yield

    def checkpoint_gradients(self) -> None:
        if not self.model.supports_gradient_checkpointing:
            raise SettingError(f"{self.reference.name} has no gradient checkpointing.", "Turn that setting off.")
        # The reentrant form would not carry gradients to the source's keys, which arrive in a keyword argument.
        enable = getattr(self.model, "activation_checkpointing_enable", self.model.gradient_checkpointing_enable)
        enable({"use_reentrant": False})
        if self.tuning == "frozen":  # Its blocks will be in training mode, and must still have no dropout.
            self.set_dropout(0.0)

    def set_dropout(self, rate: float) -> None:
        for module in self.modules():
            if isinstance(module, nn.Dropout):
                module.p = rate
            for name in ("dropout", "attention_dropout"):  # Some modules hold a rate themselves.
                if isinstance(getattr(module, name, None), float):
                    vars(module)[name] = rate

    def train(self, mode: bool = True) -> Self:
        """A frozen LM runs without dropout."""
        super().train(mode and self.tuning != "frozen")
        for module in self.modules():
            if getattr(module, "gradient_checkpointing", False):
                module.training = mode  # A block is checkpointed only in training mode.
        for part in self.tower_modules:
            part.eval()
        return self

    def export(self, folder: Path, weights: bool, merged: bool = False) -> None:
        """With `merged`, LoRA's matrices are added to the weights."""
        if weights:
            PlainWeights(self, merged).save(folder)

    def find_files_at(self, reference: Reference) -> None:
        """Names another copy of the LM's files, when the one that it was loaded from goes away."""
        self.reference, self.stamp = reference, reference.stamp()
        if self.rounded:
            self.rounded.reference, self.rounded.stored = reference, StoredWeights(reference)

    def added_weights(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self.named_parameters() if ".lora_" in name}
