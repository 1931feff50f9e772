"""Tries the likely routes on validation rows, and keeps the best.

The likeliest is an ordinary run, so there soon is a model in the folder. The others are short trials, and one that
wins takes its place. The model's record has the figures, which is how a resumed run knows what is left to try.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field, replace
from functools import reduce
from typing import Any

from graftlm.config.settings import Running, TrainSettings
from graftlm.core.errors import GraftError, ResourceError
from graftlm.core.hardware import memory_advice, release_memory, tight_heap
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
    as_chosen,
    compared_rows,
    for_trial,
    likely_routes,
    sparing,
    why_not_compared,
)
from graftlm.training.routes.merit import MARGIN, Merit
from graftlm.training.routes.texts import Checked, kind_of, row_of, supported_share, survey
from graftlm.verdict.judges.panel import unload_judges

GOOD_ENOUGH = 0.7  # A small graft that has this verdict and this share of the facts spares a large LM's download.
TRIAL_SECONDS = 180  # With less time left, no challenger starts.


@dataclass
class Comparison:
    job: Job
    dataset: Dataset
    settings: TrainSettings  # The user's.
    started: TrainSettings  # The same, with the defaults of the run that is resumed.
    # What a model's record and a checkpoint keep. It has nothing of the table's rows. The folder's route is "chosen".
    state: dict[str, Any] = field(default_factory=dict)
    samples: dict[str, str] = field(default_factory=dict)
    own: list[Checked] | None = None
    record: dict[str, Any] = field(default_factory=dict)  # That of the chosen route's model.
    kept: Graft | Plan = field(init=False)  # An untuned LM is let go, since it is large and quick to load again.

    def run(self) -> Runtime:
        job, self.state = self.job, dict(self.job.earlier.get("comparison", {}))
        if self.state:
            plan = self._plan(job, ROUTES[self.state["chosen"]])
        elif reason := why_not_compared(plan := self._plan(job, SMALL)):
            if plan.spec.tune != "none":
                note(f"No other route is tried, since {reason}.")
            return job.run(job.prompted(plan))[0]
        else:
            plan = self._begin(plan)
        self._run_first(plan)
        while untried := self.state["untried"]:
            self._challenge(ROUTES[untried[0]])
        if (best := self._best()).name != self.state["chosen"]:
            self._make_room()
            note(f"The best route is {best.title}, which now trains on all rows.")
            self.state["chosen"] = best.name
            again = replace(job, earlier={}, out=replace(job.out, overwrite=True, resume=False))
            self._run_whole(again, self._plan(again, best))
        show_lines(self._lines())
        if isinstance(model := self.kept, Plan):
            self._make_room()
            model = build(model)
        model.record, model.self_contained = self.record, self.settings.self_contained
        return Runtime.of(model, Running(), judging=self.settings.judging)

    def _begin(self, small: Plan) -> Plan:
        """Puts the routes in order, and returns the plan of the first."""
        self.own = survey(small, self.job.deadline.share(0.1))
        (routes, reason), plan = likely_routes(small, supported_share(self.own)), small
        try:
            plan = small if routes[0] is SMALL else self._plan(self.job, routes[0])
        except GraftError as error:
            warn(f"The routes with a large LM are left out. {error}")
            routes, reason = [SMALL], "there is no other"
        note(f"The first route is {routes[0].title}: {reason}. --lm or --tune chooses one yourself.")
        self.state = {"chosen": routes[0].name, "untried": [each.name for each in routes[1:]], "routes": {}}
        return plan

    def _plan(self, job: Job, route: Route) -> Plan:
        settings = route.applied(self.started if job.earlier else self.settings)
        if job.is_trial or route is EXAMPLES:  # So a log has the losses of one model.
            settings = settings.replace(log_with=[])
        dataset = for_trial(self.dataset, route, settings.seed) if job.is_trial or route.is_light else self.dataset
        if route is SMALL and dataset is not self.dataset:  # If it wins, it trains again and chooses its search then.
            settings = settings.replace(epochs=1, batch_size=4, try_decoding=False)
        if route is TUNED and not job.earlier:
            with quiet(warnings_too=True):
                large = self._plan(job, EXAMPLES).spec
            # Its form is named, since the trial of int4 would take as long as the tuning.
            settings = settings.replace(lm=large.lm, quantize=large.quantize or "auto")
        plan = job.plan(replace(dataset, columns=dataset.columns.fresh()), settings)
        if route is TUNED and "gradient_checkpointing" not in settings.model_fields_set:
            plan = sparing(plan)
        if route is not SMALL and not plan.spec.frame.chat:
            raise ResourceError(f"No instruction-tuned LM can be used: {plan.reasons['lm'].rpartition('; ')[0]}.")
        return plan if route is SMALL else as_chosen(plan)

    def _run_first(self, plan: Plan) -> None:
        """A large LM's weights may fail to arrive, or to fit. The small LM then takes its place."""
        job, advice = self.job, "--lm names a smaller one."
        if self.state["chosen"] != EXAMPLES.name or job.earlier:
            return self._run_whole(job, plan)
        try:
            with memory_advice(advice):
                return self._run_whole(job, plan)
        except ResourceError as error:
            warn(f"The routes with a large LM are left out. {error}")
        release_memory(job.device)
        self.state = {"chosen": SMALL.name, "untried": [], "routes": {}}
        job = replace(job, out=replace(job.out, overwrite=True, resume=False))
        self._run_whole(job, self._plan(job, SMALL))

    def _run_whole(self, job: Job, plan: Plan) -> None:
        """Makes the chosen route's model, as an ordinary run does."""
        route = ROUTES[self.state["chosen"]]
        job = replace(job, deadline=job.deadline.share(0.5)) if route is EXAMPLES else job
        runtime, closing = job.run(plan := job.prompted(plan, self.own), self.state)
        self.state = runtime.model.record.get("comparison", self.state)
        if route.name not in self.state["routes"]:
            merit = self._measure(route, runtime, plan, closing)
            if route is SMALL and self.state["untried"] and min(merit.verdict, merit.facts) >= GOOD_ENOUGH:
                note("These texts are true and complete enough, so no larger LM is tried. --tune none tries one.")
                self.state["untried"] = []
        self._keep(runtime.model, plan)
        job.save_record(self.record)

    def _challenge(self, route: Route) -> None:
        """Tries the next route. A small LM that wins on a part of the rows is left for `run` to train on all."""
        found = None
        if self.job.deadline.left() < TRIAL_SECONDS:
            note(f"There is no time left to try {route.title}.")
        else:
            found = self._try(route)
        self.state["untried"].pop(0)
        is_part = found and route is SMALL and len(found[1].dataset.train) < len(self.dataset.train)
        if found and self._best() is route and not is_part:
            self.state["chosen"] = route.name
            self._keep(*found)
            self.job.save(found[0], overwrite=True)
        else:
            self.job.save_record(self.record)

    def _try(self, route: Route) -> tuple[Graft, Plan] | None:
        """A challenger that cannot be fetched or does not fit is no reason to fail, since there is a model already."""
        job, untried = self.job, self.state["untried"]
        note(f"Trying {route.title}." + (f" If you stop this, {job.out.path} keeps its model." if job.out.path else ""))
        self._make_room()
        may_train_again = route is SMALL or self._best().name != self.state["chosen"]
        trial = job.trial(1 / (len(untried) + may_train_again))
        try:
            with memory_advice(""), tight_heap() if route is TUNED else nullcontext():
                runtime = trial.run(plan := trial.prompted(self._plan(trial, route), self.own))[0]
                self._measure(route, runtime, plan, None)
        except GraftError as error:
            warn(f"The route of {route.title} is left out. {error}")
            return None
        return runtime.model, plan

    def _make_room(self) -> None:
        """The last route's LM lasts until the garbage is collected, and must not meet the next one."""
        unload_judges()
        release_memory(self.job.device)

    def _keep(self, model: Graft, plan: Plan) -> None:
        self.record = model.record
        self.record["comparison"] = self.record["run"]["comparison"] = self.state
        is_last = not self.state["untried"] and self._best().name == self.state["chosen"]
        self.kept = plan if plan.spec.tune == "none" and not is_last else model

    def _best(self) -> Route:
        """The routes are in the order in which they were tried."""
        overall = {name: figures["overall"] for name, figures in self.state["routes"].items()}
        return ROUTES[reduce(lambda best, name: name if overall[name] > MARGIN * overall[best] else best, overall)]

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
        texts, kinds = [result.text for _, result in written], [kind_of(plan, each) for each in examples]
        merit = Merit.of(rows, texts, [each.references[0] for each in examples], verdicts, kinds)
        figures = asdict(merit) | {"overall": merit.overall, "seconds_a_text": seconds / len(results)}
        self.state["rows"], self.samples[route.name] = len(examples), texts[0]
        self.state["routes"][route.name] = {key: round(value, 3) for key, value in figures.items()}
        self.state["routes"][route.name]["training_rows"] = len(plan.dataset.train) if plan.method_spec.trains else 0
        return merit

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
