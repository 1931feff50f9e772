"""Finding a review's rows and changing them, its rules, and its random sample."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field

from graftlm.app import jobs, rows, trial, trust
from graftlm.app.reviewer import Reviewer
from graftlm.app.routes.parameters import Id, Number, Posted, Tab
from graftlm.app.workspace import Record, Workspace
from graftlm.config.rules import Rules
from graftlm.core.errors import SettingError
from graftlm.web.errors import HTTPError

Scope = Literal["empty", "look", "unapproved", "kept"]
State = Literal["failed", "look", "flagged", "checking", "pass", "waiting", "empty", "approved", "kept"]


class TargetRules(BaseModel, extra="forbid"):
    max_chars: int | None = Field(default=None, ge=1)
    require: list[str] = []
    ban: list[str] = []
    pattern: str = ""


def review_routes(workspace: Workspace) -> APIRouter:
    router = APIRouter()

    @contextmanager
    def reviewing(review: int, tab: str) -> Iterator[Reviewer]:
        with workspace.writing() as database:
            yield Reviewer(database, database.get("reviews", review), tab)

    def change_row(id: int, tab: str, change: Callable[[Reviewer], Any]) -> Record:
        with reviewing(workspace.get("rows", id)["review"], tab) as reviewer:
            change(reviewer)
            return {"row": rows.shown(reviewer.database.get("rows", id))}

    @router.get("/reviews/{id}/rows")
    def find_rows(
        id: Id,
        state: Annotated[list[State], Query()] = [],  # noqa: B006 (FastAPI copies it.)
        kind: str = "",
        search: str = "",
        seen: Annotated[str, Query(pattern=r"^(\d{1,12}(,\d{1,12})*)?$")] = "",
    ) -> Any:
        with workspace.reading() as database:
            return JSONResponse(rows.find(database, id, state, kind, search, [int(x) for x in seen.split(",") if x]))

    @router.get("/rows")
    def rows_by_ids(id: Annotated[list[Number], Query(max_length=200)]) -> Any:
        found = workspace.all("SELECT * FROM rows WHERE id IN (SELECT value FROM json_each(?))", id)
        return {"rows": list(map(rows.shown, found))}

    @router.get("/reviews/{id}/tried")
    def tried_rows(id: Id) -> Any:
        found = workspace.all("SELECT * FROM rows WHERE review = ? AND tried = 1 ORDER BY number", id)
        return {"rows": list(map(rows.shown, found))}

    @router.post("/reviews/{id}/try")
    def try_rows(id: Id, others: Posted[bool] = False) -> Any:
        with workspace.writing() as database:
            return {"count": trial.try_rows(database, id, others)}

    @router.post("/rows/{id}/edit")
    def edit(
        id: Id, revision: Posted[Number], texts: Posted[dict[str, str]], approve: Posted[bool] = False, tab: Tab = ""
    ) -> Any:
        return change_row(id, tab, lambda reviewer: reviewer.edit(id, revision, texts, approve))

    @router.post("/rows/{id}/approve")
    def approve(id: Id, revision: Posted[Number], approved: Posted[bool] = True, tab: Tab = "") -> Any:
        return change_row(id, tab, lambda reviewer: reviewer.approve(id, revision, approved))

    @router.post("/rows/{id}/reject")
    def reject(id: Id, revision: Posted[Number], tab: Tab = "") -> Any:
        return change_row(id, tab, lambda reviewer: reviewer.reject(id, revision))

    @router.post("/rows/{id}/write")
    def write_again(id: Id, revision: Posted[Number], tab: Tab = "") -> Any:
        return change_row(id, tab, lambda reviewer: reviewer.write_again(id, revision))

    @router.post("/rows/{id}/candidates")
    def candidates(id: Id, revision: Posted[Number], problem: Posted[Number | None] = None, tab: Tab = "") -> Any:
        return change_row(id, tab, lambda reviewer: reviewer.seek(id, revision, problem))

    @router.post("/reviews/{id}/write")
    def write(id: Id, scope: Posted[Scope] = "empty", tab: Tab = "") -> Any:
        with reviewing(id, tab) as reviewer:
            return {"count": reviewer.write(scope)}

    @router.post("/reviews/{id}/stop")
    def stop_writing(id: Id) -> None:
        with workspace.writing() as database:
            database.run("UPDATE rows SET wanted = NULL WHERE review = ? AND wanted IS NOT NULL", id)

    @router.post("/reviews/{id}/approve-passed")
    def approve_passed(id: Id, count: Posted[Number], threshold: Posted[float | None] = None, tab: Tab = "") -> Any:
        with reviewing(id, tab) as reviewer:
            count = reviewer.approve_passed(count, threshold)
            trust.settle(reviewer.database, id)
        return {"count": count}

    @router.post("/reviews/{id}/undo")
    def undo(id: Id, tab: Tab = "") -> Any:
        with reviewing(id, tab) as reviewer:
            said = reviewer.undo()
            trust.settle(reviewer.database, id)
        return said

    @router.post("/reviews/{id}/rules")
    def set_rules(id: Id, rules: Posted[dict[str, TargetRules]], seen: Posted[Record]) -> Any:
        """The worker takes them up if the model can obey them. `seen` are those that the user began from."""
        given = {target: own.model_dump(exclude_defaults=True) for target, own in rules.items()}
        for own in given.values():
            Rules.parse(own)
        with workspace.writing() as database:
            pending = database.first(f"SELECT * FROM jobs WHERE kind = 'rules' AND {jobs.UNFINISHED}")
            if pending or database.get("reviews", id)["rules"] != seen:
                fault = "The rules were changed in another tab since you began, so yours are not saved yet."
                raise HTTPError(409, fault, "Compare them, and save again.")
            return {"job": jobs.add(database, "rules", review=id, rules={k: own for k, own in given.items() if own})}

    @router.post("/reviews/{id}/risk")
    def set_risk(id: Id, risk: Posted[float]) -> None:
        if risk not in trust.RISKS:
            raise SettingError(f"The risk cannot be {risk}.", "Choose one from the list.")
        with workspace.writing() as database:
            database.update("reviews", id, risk=risk)
            trust.settle(database, id)

    @router.post("/reviews/{id}/sample")
    def draw_sample(id: Id, anew: Posted[bool] = False) -> Any:
        with workspace.writing() as database:
            if anew or not trust.is_under_way(database, database.get("reviews", id)):
                trust.begin(database, id)
            return {"sample": trust.draw(database, id)}

    @router.post("/samples/{id}")
    def answer_sample(id: Id, is_right: Posted[bool], tab: Tab = "") -> Any:
        with reviewing(workspace.get("samples", id)["review"], tab) as reviewer:
            return {"message": trust.answer(reviewer, id, is_right)}

    return router
