"""What is said in a recording, by Whisper. Transcripts are cached as features are."""

import math
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graftlm.core.hardware import autocast, fast_dtype
from graftlm.core.pretrained import hushed
from graftlm.encoders.backbone import Backbone, Loaded
from graftlm.media.sounds import Sound

WINDOW_SECONDS = 30
TOKENS_PER_SECOND = 8  # Nobody speaks faster, so more is a loop.
# Whisper's authors take a window for silence or noise beyond these (Radford et al. 2022, section 4.5).
MOST_NO_SPEECH, LEAST_LOGPROB = 0.6, -1.0
JUDGED_CLIPS = 8


class Transcriber(Backbone):
    """A clip's features are its transcript in UTF-8, as numbers, after one that says if Whisper is sure of it."""

    what, example, input_names = "speech", "openai/whisper-base", ("input_features",)
    _lock = threading.Lock()  # A server transcribes on several threads, and `generate` changes the model's settings.

    def load(self, config: Any) -> Loaded:
        from transformers import AutoProcessor, GenerationConfig, WhisperForConditionalGeneration

        if config.model_type != "whisper" or config.architectures == ["WhisperEncoder"]:
            raise self.unsuitable("transcripts need a whole Whisper model")
        self.source.load(GenerationConfig)  # The cache lacks this if only the encoder was used before.
        return Loaded(self.load_weights(config, WhisperForConditionalGeneration), self.source.load(AutoProcessor))

    def preprocess(self, loaded: Loaded, item: Sound) -> tuple[Tensor, float]:
        extractor = loaded.preprocessor.feature_extractor
        count = math.ceil(item.seconds / WINDOW_SECONDS)
        windows = np.array_split(item.load(rate := extractor.sampling_rate), count)
        return extractor(windows, sampling_rate=rate, return_tensors="pt").input_features, item.seconds / count

    def encode(self, network: Any, inputs: Iterable[tuple[Tensor, float]]) -> list[Tensor]:
        rows = []
        for windows, seconds in inputs:
            heard = [self._hear(network, window[None], seconds) for window in windows]
            text = " ".join(text for text, _ in heard if text)
            rows.append(torch.tensor([any(is_sure for _, is_sure in heard), *text.encode()], dtype=torch.float32))
        return rows

    def _hear(self, network: Any, window: Tensor, seconds: float) -> tuple[str, bool]:
        """Decodes greedily, in the language that Whisper finds likeliest. Its own `generate` would encode twice."""
        tokenizer, settings = self.loaded().preprocessor.tokenizer, network.generation_config
        with self._lock, hushed(), autocast(window.device, fast_dtype(window.device)):
            encoded, cache = network.get_encoder()(window), None

            def after(ids: Sequence[int]) -> Tensor:
                nonlocal cache
                tokens = torch.tensor([ids], device=window.device)
                output = network(encoder_outputs=encoded, decoder_input_ids=tokens, use_cache=True, **(cache or {}))
                cache = next({key: output[key]} for key in ("cache", "past_key_values") if key in output)
                return output.logits[0, -1].float()

            first = after([settings.decoder_start_token_id])
            no_speech = float(first.softmax(0)[settings.no_timestamps_token_id - 1])
            languages = list(getattr(settings, "lang_to_id", {}).values()) if settings.is_multilingual else []
            start = [languages[int(first[languages].argmax())], settings.task_to_id["transcribe"]] if languages else []
            ids, logprobs, logits = [], [], after([*start, settings.no_timestamps_token_id])
            for _ in range(min(int(10 + TOKENS_PER_SECOND * seconds), network.config.max_target_positions - 5)):
                logits[settings.suppress_tokens or []] = logits[tokenizer.eos_token_id + 1 :] = -torch.inf
                logprobs.append(float(logits.log_softmax(0).max()))
                if (token := int(logits.argmax())) == tokenizer.eos_token_id:
                    break
                ids.append(token)
                logits = after([token])
        is_sure = float(np.mean(logprobs)) > LEAST_LOGPROB
        is_silent = no_speech > MOST_NO_SPEECH and not is_sure
        text = "" if is_silent else tokenizer.decode(ids, clean_up_tokenization_spaces=False).strip()
        return text, is_sure and no_speech < MOST_NO_SPEECH and any(map(str.isalnum, text))

    def transcript(self, sound: Sound) -> str:
        return bytes(self.features([sound])[0][1:].int().tolist()).decode()

    def hears_speech(self, sounds: Sequence[Sound]) -> bool:
        """Judges a few of the clips."""
        some = sounds[:: max(1, len(sounds) // JUDGED_CLIPS)][:JUDGED_CLIPS]
        return 2 * sum(int(row[0]) for row in self.features(some)) > len(some)
