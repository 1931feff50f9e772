"""Making models, choosing between them, and connecting a teacher or a judge."""

from collections.abc import Callable
from typing import Annotated, Any

from fastapi import APIRouter
from pydantic import Field

from graftlm.app import jobs, lessons, models
from graftlm.app.processes import Processes
from graftlm.app.routes.parameters import ColumnChoice, Id, Name, Posted
from graftlm.app.rows import ALL_IS_STALE
from graftlm.app.services import Service, Services, try_out
from graftlm.app.workspace import Database, Record, Workspace
from graftlm.core.chat_api import Role
from graftlm.core.errors import SettingError
from graftlm.web.errors import HTTPError

Line = Annotated[str, Field(max_length=4096)]


def model_routes(workspace: Workspace, processes: Processes) -> APIRouter:
    router = APIRouter()

    def start_training(add: Callable[[Database], int]) -> Record:
        with processes.lock:
            processes.status()
            with workspace.writing() as database:
                if jobs.is_training(database):
                    raise HTTPError(409, "A model is being trained already.", "Wait for it, or stop it.")
                job = add(database)
                services = services_for(database) if database.get("jobs", job)["kind"] == "train" else {}
            processes.start_training(job, services)
        return {"job": job}

    def services_for(database: Database) -> Services:
        for stored in database.all("SELECT role FROM services"):
            if (role := stored["role"]) not in processes.services:
                fix = "Under Models, connect it again or remove it."
                raise HTTPError(409, f"The {role} has not been connected since the app was started.", fix)
        return dict(processes.services)

    def with_texts(database: Database, body: ColumnChoice) -> Record:
        return body.model_dump() | lessons.plan_training(
            database, database.get("sheets", body.sheet)["id"], body.targets
        )

    @router.post("/instruct")
    def instruct(body: ColumnChoice) -> Any:
        if not body.prompt:
            raise SettingError("There is no instruction.", "Say in your own words what should be written.")
        if len(body.targets) > 1:
            raise SettingError("An instruction writes one column.", "Tick only one, or train a model on texts.")
        with workspace.writing() as database:
            database.get("sheets", body.sheet)
            return {"job": jobs.add(database, "instruct", **body.model_dump())}

    @router.post("/inspect")
    def inspect(body: ColumnChoice) -> Any:
        with workspace.writing() as database:
            return {"job": jobs.add(database, "inspect", **with_texts(database, body))}

    @router.post("/train")
    def train(body: ColumnChoice) -> Any:
        return start_training(lambda database: jobs.add(database, "train", **with_texts(database, body)))

    @router.post("/reviews/{id}/learn")
    def learn(id: Id) -> Any:
        def add(database: Database) -> int:
            if database.setting("review") != id:
                raise HTTPError(409, "Another tab has opened another sheet or model.", "Reload the page.")
            plan = lessons.plan_round(database, database.get("reviews", id), database.setting("model"))
            return jobs.add(database, "learn", **plan)

        return start_training(add)

    @router.post("/training/{id}/retry")
    def retry_training(id: Id) -> Any:
        def renew(database: Database) -> int:
            query = "UPDATE jobs SET status = 'waiting', progress = '{}', error = NULL"
            if not database.run(f"{query} WHERE id = ? AND {jobs.OF_TRAINER} AND status = 'failed'", id).rowcount:
                raise HTTPError(409, "That training has not failed, so there is nothing to try again.")
            if (model := database.get("jobs", id)["request"].get("model")) and not database.get("models", model)[
                "folder"
            ]:
                raise HTTPError(409, "The model that it started from has been removed.", "Start a new round.")
            return id

        return start_training(renew)

    @router.post("/training/stop")
    def stop_training() -> None:
        processes.stop_training()

    @router.post("/worker/restart")
    def restart_worker() -> None:
        with workspace.writing() as database:
            jobs.start_over(database)
        processes.start_worker()

    @router.post("/reopen")
    def reopen() -> None:
        with workspace.writing() as database:
            jobs.prepare(database)

    @router.get("/models/nearby")
    def nearby_models() -> Any:
        return {"folders": models.nearby_models()}

    @router.post("/models")
    def open_model(folder: Posted[Line]) -> Any:
        return use_model(models.open_model(workspace, folder))

    @router.post("/models/{id}/use")
    def use_model(id: Id) -> Any:
        with workspace.writing() as database:
            models.use(database, id)
        return {"model": id}

    @router.post("/models/{id}/choose")
    def choose_model(id: Id, keeps_new: Posted[bool]) -> None:
        with workspace.writing() as database:
            models.choose(database, id, keeps_new)

    @router.post("/models/{id}/name")
    def name_model(id: Id, name: Posted[Name]) -> None:
        with workspace.writing() as database:
            database.update("models", id, name=name, about=database.get("models", id)["about"] | {"named": True})

    @router.delete("/models/{id}")
    def remove_model(id: Id) -> None:
        models.remove(workspace, id)

    def refuse_while_training() -> None:
        with workspace.reading() as database:
            if processes.services and jobs.is_training(database):
                fault = "A model is being trained, and goes on using the teacher and the judge that it began with."
                raise HTTPError(409, fault, "Stop it first.")

    @router.post("/services/{role}")
    def connect(role: Role, model: Posted[Name], url: Posted[Line], key: Posted[Line] = "") -> None:
        refuse_while_training()
        try_out(role, service := Service(model, url.strip(), key.strip()))
        processes.connect(role, service)
        with workspace.writing() as database:
            database.run("INSERT OR REPLACE INTO services VALUES (?, ?, ?)", role, service.model, service.url)
            if role == "judge":  # It may answer now where it did not before.
                failed = "(instr(kinds, ' unchecked ') OR instr(kinds, ' broken ')) AND texts NOT NULL AND NOT approved"
                query = f"UPDATE rows SET stale = {ALL_IS_STALE} WHERE review = ? AND {failed}"
                database.run(query, database.setting("review"))

    @router.delete("/services/{role}")
    def disconnect(role: Role) -> None:
        refuse_while_training()
        processes.connect(role, None)
        with workspace.writing() as database:
            database.run("DELETE FROM services WHERE role = ?", role)

    return router
