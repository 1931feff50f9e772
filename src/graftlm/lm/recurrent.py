"""The recurrent layers of a hybrid LM: short convolutions, Mamba and linear attention. Each is called a mixer here.

A mixer has no keys and values. So a source keeps each mixer's inputs, and a pass over whole targets runs the mixer on
those and the target's together, which needs nothing of its inside and carries gradients. Decoding turns the inputs
into the mixer's own states, which each row then has a copy of.
"""

import copy
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from graftlm.lm.kv_cache import NO_POSITION, SourceKV

_KINDS = ("conv_states", "recurrent_states")


def find_mixers(backbone: nn.Module) -> list[nn.Module]:
    def is_mixer(module: nn.Module) -> bool:
        return hasattr(module, "layer_idx") and any(isinstance(child, nn.Conv1d) for child in module.children())

    return [module for module in backbone.modules() if is_mixer(module)]


def cache_keyword(mixer: nn.Module) -> str:
    parameters = inspect.signature(mixer.forward).parameters
    return next(name for name in ("cache", "cache_params", "past_key_values") if name in parameters)


def after_source(hidden: Tensor, source_kv: SourceKV | None, mixer: int) -> tuple[Tensor, Tensor | None]:
    """Puts the source's inputs before the right-padded `hidden` [N, T, D]. Also returns where that now is."""
    if source_kv is None or not source_kv.mixer_inputs:
        return hidden, None
    read, inputs = source_kv.mask & (source_kv.positions != NO_POSITION), source_kv.mixer_inputs[mixer]
    real = torch.cat([read, read.new_ones(hidden.shape[:2])], 1)
    order = (~real).to(torch.int8).argsort(dim=1, stable=True)  # The source's padding moves to the end.
    joined = torch.cat([inputs.to(hidden.dtype), hidden], 1).take_along_dim(order[..., None], 1)
    return joined, read.sum(1, keepdim=True) + torch.arange(hidden.shape[1], device=hidden.device)


class Recurrence:
    """One LM's mixers. Their states are a list of tensors, each with the rows as its first axis."""

    def __init__(self, mixers: Sequence[nn.Module], config: Any, example: Tensor) -> None:
        """`example` is an input [1, 1, D], by which the states' shapes are found."""
        self.mixers, self.config = list(mixers), config
        self._template = self._run([example] * len(mixers))
        self._places = [
            (index, kind, key)
            for index in (mixer.layer_idx for mixer in self.mixers)
            for kind in _KINDS
            for key, state in getattr(self._template.layers[index], kind).items()
            if state is not None
        ]

    def _run(self, inputs: Sequence[Tensor]) -> Any:
        cache = DynamicCache(config=self.config)
        for mixer, hidden in zip(self.mixers, inputs, strict=True):
            mixer(hidden, **{cache_keyword(mixer): cache})
        return cache

    def states_in(self, cache: Any) -> list[Tensor]:
        return [getattr(cache.layers[index], kind)[key] for index, kind, key in self._places]

    def zeros(self, *rows: int) -> list[Tensor]:
        """Returns the states before any token."""
        return [state.new_zeros(*rows, *state.shape[1:]) for state in self.states_in(self._template)]

    def states_after(self, source_kv: SourceKV | None, examples: int) -> list[Tensor]:
        """Each example runs alone, since a mixer's mask does not keep padding out of its biases."""
        states = self.zeros(examples)
        if source_kv is not None and source_kv.mixer_inputs:
            read = source_kv.mask & (source_kv.positions != NO_POSITION)
            for example in read.any(1).nonzero()[:, 0].tolist():
                cache = self._run([inputs[example][read[example]][None] for inputs in source_kv.mixer_inputs])
                for state, own in zip(states, self.states_in(cache), strict=True):
                    state[example] = own[0]
        return states

    def cache_of(self, states: Sequence[Tensor]) -> Any:
        """Returns a cache of transformers through which the mixers update `states` in place."""
        cache = copy.copy(self._template)
        cache.layers = list(map(copy.copy, cache.layers))
        for layer in cache.layers:
            for name, value in vars(layer).items():
                if isinstance(value, dict | Tensor):
                    vars(layer)[name] = value.clone() if isinstance(value, Tensor) else dict(value)
        for (index, kind, key), state in zip(self._places, states, strict=True):
            getattr(cache.layers[index], kind)[key] = state
        return cache
