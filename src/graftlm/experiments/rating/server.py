"""The rating page: plain forms, one text at a time, with no sign of the system that wrote it."""

import secrets
import socket
from collections.abc import Sequence
from urllib.parse import parse_qsl, urlencode

import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import HTMLResponse, RedirectResponse, Response
from starlette.concurrency import run_in_threadpool

from graftlm.core.console import warn
from graftlm.core.errors import GraftError
from graftlm.core.listening import listen
from graftlm.evaluation.pages.cells import input_entries
from graftlm.evaluation.pages.html import Markup, page, tag
from graftlm.experiments.rating.items import Item, order_for
from graftlm.experiments.rating.store import QUESTIONS, Store
from graftlm.model.columns import Columns

TITLE, MOST_BYTES, MOST_NAME = "Rate the texts", 4096, 60


def _show(*body: Markup | None, status: int = 200) -> HTMLResponse:
    return HTMLResponse(page(TITLE, body), status, {"Cache-Control": "no-store", "Referrer-Policy": "no-referrer"})


def _form(rater: str, item: Item, columns: Columns, action: str) -> Markup:
    given = input_entries(columns, item.inputs)
    questions = [
        tag(
            "fieldset",
            tag("legend", question),
            [
                tag("label", tag("input", type="radio", name=name, value=own, required=""), f" {own}")
                for own in ("yes", "no")
            ],
        )
        for name, question in QUESTIONS.items()
    ]
    hidden = [tag("input", type="hidden", name=name, value=own) for name, own in (("rater", rater), ("item", item.key))]
    text = tag("article", tag("p", item.text, class_="text", dir="auto"))
    return tag(
        "form",
        given and tag("dl", given),
        text,
        questions,
        hidden,
        tag("button", "Save and go on"),
        method="post",
        action=action,
    )


def make_app(items: Sequence[Item], columns: Columns, store: Store, path: str) -> FastAPI:
    """Everything is under `path`, which only those who were given the address know."""
    app, by_key = FastAPI(openapi_url=None), {item.key: item for item in items}

    @app.get(path)
    def next_text(rater: str = "") -> Response:
        if not (rater := " ".join(rater.split())[:MOST_NAME]):
            name = tag(
                "label", "Your name ", tag("input", name="rater", required="", autofocus="", maxlength=MOST_NAME)
            )
            return _show(
                tag("p", "Give the same name later to go on where you stopped."),
                tag("form", name, tag("button", "Start")),
            )
        left = [item for item in order_for(rater, items) if (rater, item.key) not in store.rated]
        if not left:
            return _show(tag("p", f"Thank you, {rater}. You have rated all {len(items)} texts."))
        return _show(
            tag("p", f"Text {len(items) - len(left) + 1} of {len(items)}"), _form(rater, left[0], columns, path)
        )

    @app.post(path)
    async def save(request: Request) -> Response:
        body = b""
        async for piece in request.stream():
            if len(body := body + piece) > MOST_BYTES:
                return _show(tag("p", "That is too long for a rating."), status=413)
        form = dict(parse_qsl(body.decode(errors="replace")))
        item, rater = by_key.get(form.get("item", "")), form.get("rater", "")[:MOST_NAME]
        if not (item and rater and all(form.get(name) in ("yes", "no") for name in QUESTIONS)):
            return _show(tag("p", "Nothing was saved. Go back, and answer every question."), status=422)
        try:
            await run_in_threadpool(store.add, rater, item, {name: form[name] == "yes" for name in QUESTIONS})
        except GraftError as error:
            warn(str(error))
            return _show(
                tag("p", "The rating could not be saved. Tell whoever runs this page, then reload."), status=507
            )
        return RedirectResponse(f"{path}?{urlencode({'rater': rater})}", 303)

    return app


def open_server(
    items: Sequence[Item], columns: Columns, store: Store, host: str, port: int
) -> tuple[uvicorn.Server, socket.socket, str]:
    """A server to run on the socket, and the page's address. Port 0 takes a free one."""
    (listening, address), path = listen(host, port), f"/{secrets.token_urlsafe(12)}"
    server = uvicorn.Server(uvicorn.Config(make_app(items, columns, store, path), log_level="warning"))
    return server, listening, address + path
