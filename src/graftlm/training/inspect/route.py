"""The route that `train` would start with, and those that it would try next."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from graftlm.config.settings import TrainSettings
from graftlm.core.errors import GraftError
from graftlm.core.messages import quiet
from graftlm.methods.base import Method
from graftlm.training.clock import NEVER
from graftlm.training.dataset import Dataset
from graftlm.training.plan import Plan, make_plan
from graftlm.training.plan.memory import check_fits
from graftlm.training.printing import format_download
from graftlm.training.routes.likely import EXAMPLES, ROUTES, SMALL, as_chosen, deciding, likely_routes, why_not_compared
from graftlm.training.routes.texts import Checked, supported_share, survey


def first_route(
    dataset: Dataset, settings: TrainSettings, options: Method.Options
) -> tuple[Plan, dict[str, Any], list[Checked]]:
    """Returns the route's plan and its part of the report, and the texts that were checked to choose it."""

    def plan_of(settings: TrainSettings) -> Plan:
        return make_plan(replace(dataset, columns=dataset.columns.fresh()), settings, options, roughly=True)

    plan, is_open = plan_of(settings), not deciding(settings, options)
    route: dict[str, Any] = {"order": [], "teacher": settings.teacher, "download": format_download(plan)}
    if reason := why_not_compared(plan) if is_open else "your settings choose this one":
        return plan, route | {"reason": reason}, []
    routes, reason = likely_routes(plan, supported_share(own := survey(plan, NEVER)))
    try:
        with quiet(warnings_too=True):
            check_fits(large := plan_of(EXAMPLES.applied(settings)))
    except GraftError:
        large = None
    if not (large and large.spec.frame.chat):
        return plan, route | {"reason": "no instruction-tuned LM can be used here"}, own
    route["download"] = " ".join(dict.fromkeys(filter(None, map(format_download, (plan, large))))) or None
    route |= {"order": [each.name for each in routes], "reason": reason, "large_lm": large.spec.lm}
    return plan if routes[0] is SMALL else as_chosen(large), route, own


def format_route(route: Mapping[str, Any], training: Mapping[str, Any]) -> Iterator[str]:
    if route["order"]:
        first, *others = (ROUTES[name].title for name in route["order"])
        yield f"The first route is {first}: {route['reason']}."
        unless = "Unless its texts are true and complete enough, " if first == SMALL.title else "After it, "
        yield f"{unless}train tries the other routes ({'; '.join(others)}), and keeps the best."
        yield f"The large LM is {route['large_lm']}. --lm or --tune chooses one route yourself."
    else:
        how = "untrained" if training["tune"] == "none" else "tuned"
        taught = f" on texts that {route['teacher']} writes" if route["teacher"] else ""
        yield f"The route is {training['lm']}, {how}{taught}. No other is tried, since {route['reason']}."
    if route["download"]:
        yield route["download"]
