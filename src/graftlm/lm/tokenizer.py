"""The LM's tokenizer, made safe for users' text."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from graftlm.core.cells import fingerprint
from graftlm.core.errors import GraftError
from graftlm.core.pretrained import Reference


class Tokenizer:
    def __init__(self, reference: Reference) -> None:
        self.name = reference.name
        self.pretrained: Any = reference.load(AutoTokenizer)
        self._lock = threading.Lock()  # Each call sets the shared tokenizer's options.
        self._token_texts: dict[int, str] = {}
        self.size = len(self.pretrained)
        plain, marked = self.encode("a"), self.pretrained("a")["input_ids"]
        if not plain:
            raise GraftError(f"{self.name} has no tokenizer files. Save its tokenizer there with save_pretrained.")
        if self.pretrained.eos_token_id is None:
            raise GraftError(
                f"The tokenizer of {self.name} has no end-of-text token, so the model could never stop. "
                "Set its eos_token and save it again, or choose another --lm."
            )
        self.eos: int = self.pretrained.eos_token_id
        self.bos: list[int] = marked[: marked.index(plain[0])]  # What the tokenizer puts before a text.
        self.markers = {
            token.content: index for index, token in self.pretrained.added_tokens_decoder.items() if token.special
        }

    def encode(self, text: str, markers: bool = False) -> list[int]:
        """Without `markers`, the name of a special token in `text` is encoded as ordinary text."""
        with self._lock:
            encoded = self.pretrained(text, add_special_tokens=False, split_special_tokens=not markers, verbose=False)
        return encoded["input_ids"]

    def decode(self, ids: Sequence[int], markers: bool = False) -> str:
        with self._lock:
            return self.pretrained.decode(
                list(ids), skip_special_tokens=not markers, clean_up_tokenization_spaces=False
            )

    def token_texts(self, ids: Sequence[int]) -> list[str]:
        """Returns each token's text. Each is decoded after another token, since some tokenizers drop a first space."""
        start = len(self.decode([self.eos], markers=True))
        for token in ids:
            if token not in self._token_texts:
                self._token_texts[token] = self.decode([self.eos, token], markers=True)[start:]
        return [self._token_texts[token] for token in ids]

    def digest(self) -> str:
        """Returns a digest that is equal for tokenizers that give the same ids."""
        with self._lock:
            backend = getattr(self.pretrained, "backend_tokenizer", None)
            return fingerprint([backend.to_str() if backend else self.pretrained.get_vocab(), self.bos, self.eos])

    def save(self, folder: Path) -> None:
        self.pretrained.save_pretrained(folder)
        for template in folder.rglob("*.jinja"):  # A model stores its rendered chat template instead.
            template.unlink()
