"""A pretrained causal LM behind the few calls that methods need, in full precision or in 4 bits."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D

from graftlm.config.settings import Tune
from graftlm.core.messages import GraftError, first_line
from graftlm.core.pretrained import Pretrained, Reference, hushed
from graftlm.lm import families, seam
from graftlm.lm.kv_cache import Activations, SourceKV


def four_bit_options(config: Any, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    """Returns the options of `from_pretrained` for an LM in 4 bits. Some LMs are published in 4 bits already."""
    if find_spec("bitsandbytes") is None:
        raise GraftError("An LM in 4 bits needs bitsandbytes. Run `pip install bitsandbytes`.")
    bits = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    quantization = {} if hasattr(config, "quantization_config") else {"quantization_config": bits}
    return {"device_map": {"": device}, **quantization}


class LanguageModel(Pretrained):
    """A causal LM from transformers. Load it with `probe.load_lm`, which fills in what only a real call can show."""

    def __init__(
        self, reference: Reference, vocabulary_size: int, dtype: torch.dtype, device: torch.device, bits: int | None
    ) -> None:
        super().__init__()
        config = families.load_config(reference)
        options = {"dtype": dtype, **(four_bit_options(config, dtype, device) if bits else {})}
        # Eager attention is every family's definition, which the probe compares against.
        self.model, report = reference.load_model(
            AutoModelForCausalLM, config, attn_implementation="eager", output_loading_info=True, **options
        )
        self.bits = bits
        for module in self.model.to(device).modules():
            # On some CPUs, bitsandbytes would repack a matrix into a form that passes no gradients back.
            if hasattr(module, "support_avx512bf16_for_cpu"):
                vars(module)["support_avx512bf16_for_cpu"] = False
        if missing := sorted(report["missing_keys"]):
            raise GraftError(f"{reference.name} lacks the weights {', '.join(missing[:3])}. Get a whole copy of it.")
        rows, self.width = self.model.get_input_embeddings().weight.shape
        self.reference, self.tuned, self.tuning = reference, False, "frozen"
        self.vocabulary_size = min(vocabulary_size, rows)  # Rows beyond the tokenizer's are padding.
        self.text_config = self.model.config.get_text_config()
        self.context = families.context_length(config)
        self.seam_fault: str | None = "it was not probed"
        self.windows: list[int | None] = []
        self.slot_shapes: list[tuple[int, int, int]] = []  # Each layer's key heads, key width and value width.
        self.blocks_path = families.blocks_path(self.backbone, self.layers)
        self.attention_paths: list[str] = []  # Where each layer's attention module is in the backbone.
        self.separate_head = True  # Whether the output layer can be run apart from the backbone.
        self.cache_argument: str | None = None  # The name under which the LM takes its own cache, if we use that.
        self.hooked = False  # Grafts that share the LM must not add the hooks twice.
        self.requires_grad_(False).eval()

    @property
    def backbone(self) -> nn.Module:
        return self.model.base_model

    @property
    def body(self) -> nn.Module:
        """The module whose first output `logits` takes."""
        return self.backbone if self.separate_head else self.model

    @property
    def blocks(self) -> nn.ModuleList:
        return self.backbone.get_submodule(self.blocks_path)  # type: ignore[return-value]

    @property
    def layers(self) -> int:
        return self.text_config.num_hidden_layers

    @property
    def device(self) -> torch.device:
        return self.model.get_input_embeddings().weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.model.get_input_embeddings().weight.dtype

    def embed(self, ids: Tensor) -> Tensor:
        """Returns the embeddings of token ids. Embeddings are returned as they are."""
        return ids if torch.is_floating_point(ids) else self.model.get_input_embeddings()(ids)

    def forward_context(self, mask: Tensor, source_kv: SourceKV | None = None, **options: Any) -> seam.ForwardContext:
        """Describes a pass over right-padded tokens. Each row's positions follow those of its source."""
        positions = torch.arange(mask.shape[1], device=mask.device).expand(mask.shape)
        if source_kv is not None:
            positions = positions + source_kv.read_lengths[:, None]
        return seam.ForwardContext(positions, self.windows, source_kv, packed=mask.flatten().nonzero()[:, 0], **options)

    def forward(
        self, inputs: Tensor, mask: Tensor, source_kv: SourceKV | None = None, activations: Activations | None = None
    ) -> Tensor:
        """Returns the hidden states [M, D] at the real positions of right-padded token ids or embeddings."""
        if self.seam_fault is None:
            return seam.run(self.backbone, inputs, self.forward_context(mask, source_kv, activations=activations))[0]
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

    def tune(self, tuning: Tune, lora_rank: int) -> None:
        self.tuning, self.tuned = tuning, tuning == "full"
        self.requires_grad_(self.tuned)
        if tuning == "lora":
            self._add_lora(lora_rank)

    def _add_lora(self, rank: int) -> None:
        from peft import LoraConfig, inject_adapter_in_model

        head = self.model.get_output_embeddings()
        linear = {
            name: module
            for name, module in self.model.named_modules()
            if isinstance(module, nn.Linear | Conv1D) and module is not head
            # Mamba's mixer multiplies by these two matrices without calling their modules.
            if not name.endswith(("mixer.out_proj", "mixer.dt_proj"))
        }
        transposed = any(isinstance(module, Conv1D) for module in linear.values())
        config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=list(linear), fan_in_fan_out=transposed)
        try:
            inject_adapter_in_model(config, self.model)
        except ValueError as error:
            raise GraftError(
                f"LoRA cannot be added to {self.reference.name}: {first_line(error)} Use --tune full or frozen."
            ) from error
        for weight in self.parameters():
            if weight.requires_grad:
                weight.data = weight.data.float()

    def checkpoint_gradients(self) -> None:
        if not self.model.supports_gradient_checkpointing:
            raise GraftError(f"{self.reference.name} has no gradient checkpointing. Turn gradient_checkpointing off.")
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
        return self

    def export(self, folder: Path, weights: bool, merged: bool = False) -> None:
        """With `merged`, LoRA's matrices are added to the weights."""
        if not weights:
            return
        if self.bits:  # The unrounded LM does not tie the folder to one version of bitsandbytes.
            with hushed():
                return self.reference.load_model(AutoModelForCausalLM, dtype="auto").save_pretrained(folder)
        state = self.model.state_dict()
        state = {name.replace(".base_layer.", "."): tensor for name, tensor in state.items() if ".lora_" not in name}
        for name, module in self.model.named_modules() if merged else ():
            if hasattr(module, "lora_A"):
                state[f"{name}.weight"] = (module.weight + module.get_delta_weight("default")).to(self.dtype).detach()
        with hushed():
            self.model.save_pretrained(folder, state_dict={name: w.contiguous() for name, w in state.items()})

    def added_weights(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self.named_parameters() if ".lora_" in name}
