"""One example as the model gets it, decoded from the token ids that training uses."""

from typing import Any

from graftlm.core.messages import printable
from graftlm.model.preprocessor import TokenizedExample
from graftlm.training.plan import Plan
from graftlm.training.prepare.grounding import TRIAL_TEXTS, grounded_example, why_not_grounded


def first_taught(plan: Plan, unsupported: dict[str, Any] | None) -> TokenizedExample:
    """Grounds and transcribes only the example that is shown. `unsupported` is what a sample says of all texts."""
    example = plan.dataset.train[0]
    if not why_not_grounded(plan):
        supported = 1 - unsupported["share"] if unsupported else 1
        grounded = (grounded_example(plan, each, supported) for each in plan.dataset.train[:TRIAL_TEXTS])
        example = next(filter(None, grounded), example)
    plan.dataset.columns.prepare_text([example.inputs])
    return plan.train.preprocessor.example(example)


def example_of(plan: Plan, item: TokenizedExample) -> dict[str, Any] | None:
    """A method that trains nothing has no example. Pictures and sounds stand as a mark in the place of their tokens."""
    if not plan.method_spec.trains:
        return None
    preprocessor, row = plan.train.preprocessor, item.example.inputs
    ids, decode = preprocessor.source(row)[0], preprocessor.template.tokenizer.decode
    source = decode(ids, True)
    # Some tokenizers drop the first space of what they decode, so the target is decoded where it stands.
    target = decode([*ids, *item.targets[0]], True)[len(source) :]
    for spec, encoder in (each for each in preprocessor.columns.perceived if each[0].name in row):
        assert preprocessor.perception
        for tokens in map(preprocessor.perception.tower.tokens, encoder.items_for_tower(row[spec.name])):
            source = source.replace(
                decode(tokens, True).strip(), f"[{spec.kind} {spec.name!r}: {len(tokens)} tokens]", 1
            )
    vectors = [spec.name for spec, _ in preprocessor.columns.projecting if spec.name in row]
    cut = ["input"] * item.source_cut + ["target"] * (item.targets[0][-1] != preprocessor.template.end_token)
    return {"input": source, "vectors": vectors, "target": target, "cut": cut}


def format_example(example: dict[str, Any]) -> list[str]:
    """Each line of a text follows a bar, so that no cell can pass for graftlm's own words."""
    lines = ["One example, as the model gets it"]
    for part in ("input", "target"):
        lines.append(f"  {part.capitalize()}" + (", cut to its limit:" if part in example["cut"] else ":"))
        lines += [f"    |{line}" for line in printable(example[part]).split("\n")]
        if part == "input" and example["vectors"]:
            lines.append(f"    and, as vectors: {', '.join(map(repr, example['vectors']))}")
    return lines
