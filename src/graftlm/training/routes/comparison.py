"""Tries the likely routes on validation rows, and keeps the best.

The likeliest is an ordinary run, so there soon is a model in the folder. The others are short trials, and one that
wins takes its place. The model's record has the figures, which is how a resumed run knows what is left to try.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from graftlm.config.settings import Running, TrainSettings
from graftlm.core.errors import GraftError
from graftlm.core.hardware import release_memory
from graftlm.core.messages import note, quiet, shorten, show_lines, warn
from graftlm.engine.backend import Runtime
from graftlm.engine.generate import generate
from graftlm.evaluation.evaluate import assessment_of
from graftlm.evaluation.report import Report
from graftlm.model.graft import Graft
from graftlm.training.closing import closing_rows
from graftlm.training.dataset import Dataset
from graftlm.training.job import Job
from graftlm.training.plan import Plan, build
from graftlm.training.routes.likely import (
    EXAMPLES,
    ROUTES,
    SMALL,
    TUNED,
    Route,
    compared_rows,
    for_trial,
    likely_routes,
    why_not_compared,
)
from graftlm.training.routes.merit import Merit
from graftlm.training.routes.texts import Checked, row_of, supported_share, survey
from graftlm.verdict.judges.panel import unload_judges

GOOD_ENOUGH = 0.7  # A small graft that has this verdict and this share of the facts spares a large LM's download.
MARGIN = 1.05  # A challenger must be better by this factor, since so few rows cannot tell closer routes apart.
TRIAL_SECONDS = 180  # With less time left, no challenger starts.


@dataclass
class _Tried:
    route: Route
    plan: Plan
    record: dict[str, Any]
    model: Graft | None  # An untuned LM is let go, since it takes much memory and is quick to load again.
    is_whole: bool = True  # Whether it had all the training that the route gives.


@dataclass
class Comparison:
    job: Job
    dataset: Dataset
    settings: TrainSettings  # The user's.
    started: TrainSettings  # The same, with the defaults of the run that is resumed.
    # What a model's record and a checkpoint keep. It has nothing of the table's rows.
    state: dict[str, Any] = field(default_factory=dict)
    samples: dict[str, str] = field(default_factory=dict)
    own: list[Checked] | None = None

    def run(self) -> Runtime:
        job, plan = self.job, None
        self.state = dict(job.earlier.get("comparison", {}))
        if not self.state:
            plan = job.plan(self.dataset, self.settings)
            if reason := why_not_compared(plan):
                if plan.spec.tune != "none":
                    note(f"No other route is tried, since {reason}.")
                return job.run(job.prompted(plan))[0]
            self.own = survey(plan, job.deadline.share(0.1))
            routes, reason = likely_routes(plan, supported_share(self.own))
            note(f"The first route is {routes[0].title}: {reason}. --lm or --tune chooses one yourself.")
            self.state = {"chosen": routes[0].name, "untried": [each.name for each in routes[1:]], "routes": {}}
        route = ROUTES[self.state["chosen"]]
        job = replace(job, deadline=job.deadline.share(0.5)) if route is EXAMPLES else job
        plan = job.prompted(plan) if plan and route is SMALL else self._plan(job, route)
        runtime, closing = job.run(plan, self.state)
        self.state = runtime.model.record.get("comparison", self.state)
        if route.name not in self.state["routes"]:
            merit = self._measure(route, runtime, plan, closing)
            if route is SMALL and min(merit.verdict, merit.facts) >= GOOD_ENOUGH:
                note("These texts are true and complete enough, so no larger LM is tried. --tune none tries one.")
                self.state["untried"] = []
            self._store(runtime.model)
        if self.state["untried"]:
            first = self._tried(route, plan, runtime.model)
            del runtime, closing
            runtime = self._challenge(first)
        show_lines(self._lines())
        return runtime

    def _plan(self, job: Job, route: Route, is_trial: bool = False) -> Plan:
        settings, dataset = (self.started if job.earlier else self.settings).replace(**route.settings), self.dataset
        if is_trial or route.is_light:
            dataset = for_trial(dataset, route, settings.seed)
        if route is TUNED and not job.earlier:
            with quiet(warnings_too=True):
                large = job.plan(dataset, self.settings.replace(**EXAMPLES.settings)).spec
            # Its form is named, since the trial of int4 would take as long as the tuning.
            settings = settings.replace(lm=large.lm, quantize=large.quantize or "auto")
        if route is SMALL and dataset is not self.dataset:
            settings = settings.replace(epochs=2)
        return job.prompted(job.plan(dataset, settings), self.own)

    def _challenge(self, first: _Tried) -> Runtime:
        best, job = first, self.job
        while untried := self.state["untried"]:
            route = ROUTES[untried[0]]
            if job.deadline.left() < TRIAL_SECONDS:
                note(f"There is no time left to try {route.title}.")
            elif (tried := self._try(route)) and self._overall(route) > MARGIN * self._overall(best.route):
                best = tried
            untried.pop(0)
            if best is first:  # Otherwise a resumed run must try the winner again, as no folder has it yet.
                job.save_record(first.record | {"comparison": self.state})
        self.state["chosen"] = best.route.name
        if not best.is_whole:
            note(f"The best route is {best.route.title}, which now trains on all rows.")
            again = replace(job, earlier={}, out=replace(job.out, overwrite=True, resume=False))
            runtime = again.run(self._plan(again, best.route), self.state)[0]
            self._store(runtime.model)
            return runtime
        model = best.model or build(best.plan)
        model.record, model.self_contained = best.record, self.settings.self_contained
        model.record["comparison"] = self.state
        if best is not first:
            model.record["run"]["comparison"] = self.state
            job.save(model, overwrite=True)
        return Runtime.of(model, Running(), judging=self.settings.judging)

    def _try(self, route: Route) -> _Tried | None:
        """A challenger that cannot be fetched or does not fit is no reason to fail, since there is a model already."""
        note(f"Trying {route.title}.")
        unload_judges()
        release_memory(self.job.device)
        trial = self.job.trial(1 / len(self.state["untried"]))
        try:
            plan = self._plan(trial, route, is_trial=True)
            if route is not SMALL and not plan.spec.frame.chat:
                raise GraftError("No instruction-tuned LM could be fetched.")
            runtime = trial.run(plan)[0]
            self._measure(route, runtime, plan, None)
        except GraftError as error:
            warn(f"The route of {route.title} is left out. {error}")
            return None
        tried = self._tried(route, plan, runtime.model)
        return replace(tried, is_whole=route is not SMALL or len(plan.dataset.train) == len(self.dataset.train))

    def _tried(self, route: Route, plan: Plan, model: Graft) -> _Tried:
        return _Tried(route, plan, model.record, None if model.spec.tune == "none" else model)

    def _measure(self, route: Route, runtime: Runtime, plan: Plan, closing: Report | None) -> Merit:
        """The closing scores of an ordinary run have the texts already."""
        examples, decoding = compared_rows(self.dataset, closing_rows(self.dataset)[0]), runtime.model.spec.decoding
        if closing and len(closing.results) >= len(examples):
            results, seconds = closing.results, closing.writing_seconds
        else:
            began = time.perf_counter()
            results = generate(runtime, [each.inputs for each in examples], decoding.replace(seed=0))
            seconds = time.perf_counter() - began
        rows, assessor = [row_of(self.dataset, each) for each in examples], runtime.assessor(decoding)
        written = list(zip(examples, results, strict=False))
        verdicts = [assessment_of(assessor, example.inputs, result) for example, result in written]
        texts = [result.text for _, result in written]
        merit = Merit.of(rows, texts, [each.references[0] for each in examples], verdicts)
        figures = asdict(merit) | {"overall": merit.overall, "seconds_a_text": seconds / len(results)}
        self.state["rows"], self.samples[route.name] = len(examples), texts[0]
        self.state["routes"][route.name] = {key: round(value, 3) for key, value in figures.items()}
        self.state["routes"][route.name]["training_rows"] = len(plan.dataset.train) if plan.method_spec.trains else 0
        return merit

    def _overall(self, route: Route) -> float:
        return self.state["routes"][route.name]["overall"]

    def _store(self, model: Graft) -> None:
        model.record["comparison"] = self.state
        self.job.save_record(model.record)

    def _lines(self) -> Iterator[str]:
        parts: Sequence[str] = ("verdict", "facts", "style", "length", "overall")
        yield f"The routes on {self.state['rows']} validation rows, from 0 to 1"
        yield f"  {'':28}" + "".join(f"{part:>9}" for part in parts) + f"{'s a text':>10}"
        for name, figures in self.state["routes"].items():
            numbers = "".join(f"{figures[part]:9.2f}" for part in parts) + f"{figures['seconds_a_text']:10.1f}"
            yield f"  {ROUTES[name].title:28}{numbers}" + ("  chosen" if name == self.state["chosen"] else "")
        if self.samples:
            row = row_of(self.dataset, closing_rows(self.dataset)[0][0])
            yield "For the row " + shorten(row.replace("\n", " | "), 400)
        yield from (f"  {ROUTES[name].title}: {shorten(text, 500)}" for name, text in self.samples.items())
