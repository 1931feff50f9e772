"""Records what programs can see of graftlm. At a release, `python -m released.pins` in tests/ stores it again."""

import contextlib
import dataclasses
import inspect
import io
import json
import re
import tempfile
from pathlib import Path

from servers import serving
from support import COLOURS, write_csv

import graftlm
from graftlm.cli import main, make_app
from graftlm.config.serving import Serving
from graftlm.config.settings import Decoding, Running, TrainSettings
from graftlm.encoders.base import encoders
from graftlm.methods.base import methods

HERE = Path(__file__).parent
FIXTURES = HERE.parent / "fixtures"
MODELS = sorted(path.parent.name for path in FIXTURES.glob("format-3/*/graftlm.json"))
ENCODER_MEMBERS = ("parse", "fit", "build", "forward", "json_schema")
# The stored models know their two texts by heart, so each search is made to go on beyond them.
SEARCHES = {
    "greedy": {"beams": 1, "min_new_tokens": 6, "no_repeat_ngram": 2},
    "beams": {"beams": 3, "n": 2, "min_new_tokens": 5, "repetition_penalty": 1.3, "length_penalty": 2},
    "beams that stop": {"beams": 3, "n": 3, "stop": ["ky", "ppl"]},
    "samples": {"temperature": 2.5, "top_k": 8, "top_p": 0.95, "n": 3, "seed": 1, "stop": ["sky"]},
    "guided": {"beams": 2, "guidance": 2, "min_new_tokens": 4},
}
METRICS = ["perplexity", "word_perplexity", "ranking", "input_use", "bleu", "chrf", "rouge", "faithfulness"]


def python_surface():
    """One line for each public name and each argument, with its place and its default."""
    public = {name: getattr(graftlm, name) for name in graftlm.__all__}
    public |= {f"Generator.{name}": member for name, member in vars(graftlm.Generator).items() if name[0] != "_"}
    public |= {f"Encoder.{name}": getattr(graftlm.Encoder, name) for name in ENCODER_MEMBERS}
    public["Encoded.pad"] = graftlm.Encoded.pad
    lines = [*public, *(f"Encoded.{field.name}" for field in dataclasses.fields(graftlm.Encoded))]
    lines += [f"Result.{name}" for name in {*dir(graftlm.Result), *graftlm.Result.__annotations__} if name[0] != "_"]
    for name, member in public.items():
        parameters = inspect.signature(member).parameters.values() if inspect.isroutine(member) else ()
        for place, parameter in enumerate(parameters):
            position = f" at {place}" if parameter.kind == parameter.POSITIONAL_OR_KEYWORD else ""
            lines.append(f"{name}({parameter.replace(annotation=parameter.empty)}){position}")
    return lines


def settings_surface():
    """One line for each setting. Only the defaults of training may change, so only those are left out."""
    trained = {"train": TrainSettings} | {f"method {name}": kind.Options for name, kind in methods.all().items()}
    built_in = ("text", "label", "number", "image", "audio", "vector", "series")
    trained |= {f"kind {name}": encoders[name].Options for name in built_in}
    lines = [f"{owner}: {key}" for owner, settings in trained.items() for key in settings.model_fields]
    for owner, settings in {"generate": Decoding, "load": Running, "serve": Serving}.items():
        lines += [f"{owner}: {key} = {field.default!r}" for key, field in settings.model_fields.items()]
    return lines


def flag_surface():
    app = make_app()
    commands = [name for name in app if not name.startswith("-")]
    arguments = {
        name: app[name].assemble_argument_collection(default_parameter=app.default_parameter) for name in commands
    }
    flags = [(name, flag) for name in commands for argument in arguments[name] for flag in argument.names]
    return [*commands, *(f"{name} {flag}" for name, flag in flags if flag.startswith("-"))]


def keys_of(value, path):
    """The path of every key in a JSON value."""
    if isinstance(value, list):
        return [key for item in value for key in keys_of(item, f"{path}[]")]
    items = value.items() if isinstance(value, dict) else ()
    return [key for name, item in items for key in (f"{path}.{name}", *keys_of(item, f"{path}.{name}"))]


def printed(*words):
    with contextlib.redirect_stdout(output := io.StringIO()):
        main([*map(str, words), "--json", "--quiet"])
    return [json.loads(line) for line in output.getvalue().splitlines()]


def output_surface(work):
    """The keys that the commands print and the server answers with, and the server's routes and metrics."""
    table, model = write_csv(work / "t.csv", [row | {"said": "sky"} for row in COLOURS]), work / "model"
    training = ["--target", "text", "--input", "colour", "--lm", FIXTURES / "checkpoint-3" / "lm", "--steps", 1]
    main(list(map(str, ["train", table, *training, "--out", model, "--quiet"])))
    manifest = json.loads((model / "graftlm.json").read_text("utf-8"))
    # The manual says what a manifest holds, but shows none of its keys. So only the outermost are pinned.
    spec = {key: {} for key in ("target", "columns", "method", "decoding") if key in manifest["model"]}
    answers = {
        "graftlm.json": dict.fromkeys(manifest) | {"model": spec},
        "inspect": printed("inspect", table, *training),
        "generate": printed(
            "generate", model, "--data", table, "-n", 2, "--check", "--logprobs", "--out", work / "o.csv"
        ),
        "evaluate": printed("evaluate", model, table),
        "measure": printed("measure", table, "--target", "text", "--output", "said", "--input", "colour"),
        "compare": printed("compare", table, *training, "--test", table, "--method", "psa", "--out", work / "runs"),
    }
    answers["compare"][0]["lm_weights"] = {}  # Its keys are the LMs' names.
    lines = [f"generate --out: {name}" for name in (work / "o.csv").read_text("utf-8-sig").split()[0].split(",")]
    row, chat = {"inputs": {"colour": "green"}}, [{"role": "user", "content": "red"}]
    bodies = {
        "/v1/generate": row | {"n": 2, "check": True, "logprobs": True},
        "/v1/score": row | {"texts": ["apple"]},
        "/v1/completions": {"prompt": "red", "logprobs": 0, "max_tokens": 1, "min_new_tokens": 1},
        "/v1/chat/completions": {"messages": chat, "logprobs": True, "top_logprobs": 1, "min_new_tokens": 1},
        "/v1/models": {},
    }
    with serving(model) as client:
        answers |= {f"POST {path}": client.post(path, json=body).json() for path, body in bodies.items()}
        answers["POST /v1/completions"]["choices"][0]["logprobs"]["top_logprobs"] = []  # Its keys are tokens.
        answers |= {f"GET {path}": client.get(path).json() for path in ("/health", "/v1/models", "/v1/models/model")}
        described = client.get("/openapi.json").json()["paths"]
        lines += [f"{verb.upper()} {path}" for path, verbs in described.items() for verb in verbs]
        lines += [f"GET {path}" for path in ("/", "/docs", "/page.js", "/page.css") if client.get(path).is_success]
        lines += re.findall(r"# TYPE (graftlm_\w+ \w+)", client.get("/metrics").text)
    return lines + [key for name, answer in answers.items() for key in keys_of(answer, name)]


def surface(work):
    return sorted({*python_surface(), *settings_surface(), *flag_surface(), *output_surface(work)})


def behaviour(name, engine="auto"):
    """A stored model's texts and scores, each as a pair of a label and a number."""
    rows = FIXTURES / "format-3" / "rows.jsonl"
    model, pairs = graftlm.load(rows.parent / name, device="cpu", engine=engine), []
    for search, settings in SEARCHES.items():
        for result in model.generate(rows, max_new_tokens=8, quiet=True, **settings):
            pairs += [(f"{search}: {text.text!r}, {text.finish_reason}", text.logprob) for text in result.candidates]
    pairs += [(f"score: {text.tokens}", text.logprob) for text in model.score(rows, ["the sky", "a cat"], quiet=True)]
    report = model.evaluate(rows, metric=METRICS, temperature=0, max_new_tokens=8, quiet=True)
    return pairs + [
        (f"{part}: {key}", score) for part in ("metrics", "input_use") for key, score in report[part].items()
    ]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        (HERE / "surface.txt").write_text("".join(f"{line}\n" for line in surface(Path(scratch))), "utf-8")
    records = [json.dumps([name, label, round(number, 5)]) for name in MODELS for label, number in behaviour(name)]
    (HERE / "behaviour.jsonl").write_text("".join(f"{record}\n" for record in records), "utf-8")
