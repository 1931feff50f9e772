"""A record of speed.py or gpu.py as tables."""

from typing import Any

from tables import table

Record = dict[str, dict[str, Any]]  # by part, by LM

WORKS = ("single", "beams")


def tables(record: Record) -> dict[str, str]:
    made = {}
    if lms := record.get("decoding"):
        columns = [(lm, work) for lm in lms for work in WORKS]
        engines = dict.fromkeys(engine for lm, work in columns for engine in lms[lm][work])
        rows = [
            [engine, *(f"{seconds:.2f}" if (seconds := lms[lm][work].get(engine)) else "" for lm, work in columns)]
            for engine in sorted(engines, key=lambda engine: engine.startswith("graftlm"))
        ]
        made["decoding"] = table(["Seconds", *(f"{lm}, {work}" for lm, work in columns)], rows)
    for part, title, form in (
        ("e2e", "Examples a second", ".2f"),
        ("captions", "Seconds", ".0f"),
        ("memory", "MB", ",.0f"),
    ):
        if lms := record.get(part):
            rows = [
                [name, *(f"{figures[name]:{form}}" for figures in lms.values())] for name in next(iter(lms.values()))
            ]
            made[part] = table([title, *lms], rows)
    for lm, runs in record.get("growth", {}).items():
        rows = [[str(run["rows"]), f"{run['seconds']:.1f}", f"{run['mb']:.0f}"] for run in runs]
        made["growth"] = table([f"Rows, {lm}", "Seconds", "MB"], rows)
    return made
