"""A row's inputs on a page, with its pictures and sound inside the page."""

import base64
import io
from typing import Any

from graftlm.core.cells import Inputs
from graftlm.data.media.pictures import Picture, Pictures
from graftlm.data.media.sounds import Sound
from graftlm.evaluation.pages.html import Markup, joined, tag
from graftlm.model.columns import Columns

PIXELS, RATE, SECONDS = 256, 16000, 60


def _address(kind: str, content: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(content.getvalue()).decode()}"


def picture_address(picture: Picture) -> str:
    image = picture.load()
    image.thumbnail((PIXELS, PIXELS))
    image.save(content := io.BytesIO(), "JPEG", quality=85)
    return _address("image/jpeg", content)


def _sound(sound: Sound) -> Markup:
    import soundfile

    soundfile.write(content := io.BytesIO(), sound.load(RATE)[: RATE * SECONDS].clip(-1, 1), RATE, format="WAV")
    cut = f"The first {SECONDS} of {sound.seconds:.0f} seconds" if sound.seconds > SECONDS else None
    return joined([tag("audio", controls="", src=_address("audio/wav", content)), cut and tag("small", cut)])


def _shown(name: str, kind: str, value: Any) -> Any:
    if isinstance(value, Pictures):
        return [tag("img", src=picture_address(item), alt=name) for item in value.items]
    if isinstance(value, Sound):
        return _sound(value)
    return tag("small", f"A {kind}" + (f" of shape {list(value.shape)}" if hasattr(value, "shape") else ""))


def entry(name: str, value: Any) -> Markup:
    """For a description list."""
    return joined([tag("dt", name), tag("dd", value, dir="auto")])


def input_entries(columns: Columns, row: Inputs) -> list[Markup]:
    spelled = columns.all_to_text(row)
    present = [spec for spec, _ in columns if spec.name in row]
    return [entry(own.name, spelled.get(own.name) or _shown(own.name, own.kind, row[own.name])) for own in present]
