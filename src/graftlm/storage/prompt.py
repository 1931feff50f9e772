"""The prompt of an exported model, as text that other engines can put around a row."""

import copy
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from graftlm.core.messages import GraftError
from graftlm.model.graft import Graft

PROMPT = "prompt.json"
PARTS = (  # In transformers, a message with pictures is a list of parts.
    "{% if row.content is not string %}{% for part in row.content if part['type'] != 'text' %}{{ PICTURE }}{% endfor %}"
    "{% set row.content = row.content | selectattr('type', 'eq', 'text') | map(attribute='text') | join %}{% endif %}"
)


@dataclass(frozen=True)
class Prompt:
    before: str
    after: str
    adds_special_tokens: bool  # Whether only the tokenizer can add the BOS token.
    picture_at: int  # Where pictures go in `before`.

    @classmethod
    def of(cls, model: Graft) -> Self:
        template, frame = model.template, model.spec.frame
        before = frame.opening + (f"{frame.prompt}\n" if frame.prompt else "")
        after = frame.cue if frame.chat else f"\n{frame.cue}"
        tokenizer, ids = copy.deepcopy(template.tokenizer.pretrained), template.source({"a": "b"})[0]
        bos = template.tokenizer.decode(template.tokenizer.bos, markers=True)
        for start, specials in (("", False), (bos, False), ("", True)):
            if tokenizer(f"{start}{before}a: b{after}", add_special_tokens=specials)["input_ids"] == ids:
                return cls(start + before, after, specials, len(start + frame.opening.rstrip(" ")))
        raise GraftError(f"The tokenizer of {model.spec.lm} cannot spell the prompt from one text. Change --lm.")

    def chat_template(self, pictures: str = "") -> str:
        """Returns a Jinja template for a message of the row's lines.

        `pictures` is Jinja that prints the pictures of the message `row.content`, and leaves only its text there.
        """
        opening, rest, after = map(quoted, (self.before[: self.picture_at], self.before[self.picture_at :], self.after))
        start = "{% set row = namespace(content=messages[-1]['content']) %}"
        return f"{start}{{{{ {opening} }}}}{pictures}{{{{ {rest} + row.content + {after} }}}}"

    def transformers_template(self, model: Graft) -> str | None:
        """There is none if only the tokenizer can add the BOS token, which it does not do for a chat."""
        pictures = PARTS.replace("PICTURE", quoted(picture_text(model))) if model.perception else ""
        return None if self.adds_special_tokens else self.chat_template(pictures)

    def write(self, model: Graft, folder: Path) -> None:
        read = [column.name for column, encoder in model.columns if not encoder.goes_through_tower]
        described: dict[str, Any] = {"before": self.before, "columns": read, "after": self.after}
        described |= {"add_special_tokens": self.adds_special_tokens, "max_source_tokens": model.spec.max_source_tokens}
        described |= {"decoding": model.spec.decoding.model_dump()}
        described |= {"fields": fields} if (fields := model.spec.frame.fields) else {}
        if model.perception:
            tower: Any = model.perception.tower
            picture = {"column": model.columns.perceived[0][0].name, "size": tower.size, "padded": tower.keeps_shape}
            described["picture"] = picture | {"text": picture_text(model), "at": self.picture_at}
        (folder / PROMPT).write_text(json.dumps(described, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def picture_text(model: Graft) -> str:
    """Returns the tokens that stand for one picture."""
    return model.template.tokenizer.decode(model.perception.tower.tokens(None), True) if model.perception else ""


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
