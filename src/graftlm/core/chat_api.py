"""The client of a chat model behind an OpenAI-compatible API, which a judge or a teacher may be."""

import threading
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal, TypeVar

import httpx

from graftlm.core.errors import SettingError

Item = TypeVar("Item")
Result = TypeVar("Result")
Conversation = list[dict[str, str]]
Role = Literal["judge", "teacher"]  # It is also the name of the flag.

KEYS: dict[Role, str] = {"judge": "GRAFTLM_JUDGE_KEY", "teacher": "GRAFTLM_TEACHER_KEY"}
IN_FLIGHT, RETRIES, CONNECT_SECONDS = 8, 3, 10.0
PROBE = [{"role": "user", "content": "Answer with the word OK."}]  # It tries a server, and holds no row.


def address(url: str, role: Role) -> httpx.URL:
    """The error does not quote the URL, which may hold a password."""
    try:
        parsed = httpx.URL(url)
    except httpx.InvalidURL:
        parsed = httpx.URL()
    if parsed.scheme not in ("http", "https") or not parsed.host or parsed.userinfo or parsed.query:
        fix = f"--{role}-url must have the form http(s)://HOST/v1, with no query. Put a key in {KEYS[role]}."
        raise SettingError(f"The {role}'s address cannot be used.", fix)
    return parsed


@dataclass
class Unanswered(Exception):
    """A request has failed in spite of its retries, but another may succeed."""

    status: int | None = None
    retry_after: str = ""

    @property
    def is_refusal(self) -> bool:
        """Whether the server objects to the request itself, so that waiting would not help."""
        return self.status in range(400, 500) and self.status not in (408, 429)

    def __str__(self) -> str:
        if self.is_refusal:
            return f"refused a request (HTTP {self.status})"
        if self.status == 200:
            return "gave no whole chat completion"
        return f"kept answering with HTTP {self.status}" if self.status else "did not answer"


class ChatClient:
    """No message quotes the server, whose errors may repeat the key."""

    def __init__(self, role: Role, model: str, url: str, key: str, timeout_seconds: float) -> None:
        import openai

        if not (key.isascii() and key.isprintable()):
            raise SettingError(f"The {role}'s key has characters that no key has.", f"Set {KEYS[role]} again.")
        self.role, self.model, self.url, self._key = role, model, address(url, role), key
        # A proxy from the environment could read a request without TLS.
        http = openai.DefaultHttpxClient(
            follow_redirects=False,
            trust_env=self.url.scheme == "https",
            event_hooks={"request": [self._before_sending]},
        )
        timeout = openai.Timeout(timeout_seconds, connect=CONNECT_SECONDS)
        self._client = openai.OpenAI(
            base_url=url, api_key="unused", timeout=timeout, max_retries=RETRIES, http_client=http
        )
        self._options, self._thread = 0, threading.local()

    def _before_sending(self, request: Any) -> None:
        """Replaces the client's headers, some of which it takes from variables that are meant for OpenAI."""
        import openai

        if (left := getattr(self._thread, "left", None)) and left.is_set():
            raise openai.OpenAIError("Nobody waits for the answer.")  # The client does not retry after this class.
        request.headers.clear()
        request.headers.update({"Host": self.url.netloc.decode(), "Content-Length": str(len(request.content))})
        request.headers.update({"Content-Type": "application/json", "User-Agent": "graftlm"})
        if self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"

    def each(
        self, work: Callable[[Item], Result], items: Sequence[Item], most: Callable[[], int] = lambda: IN_FLIGHT
    ) -> Generator[tuple[int, Result], None, None]:
        """Works on `most()` items at a time, and yields each one's index and result as it comes.

        An error is raised once the work that had begun is yielded. If the caller leaves, as at Ctrl-C, nothing more
        is sent. The threads are daemons, since those of a pool would make the program wait for a server that hangs.
        """

        def run(future: Future[Result], item: Item) -> None:
            self._thread.left = left
            try:
                future.set_result(work(item))
            except BaseException as error:
                future.set_exception(error)

        left, waiting, running = threading.Event(), enumerate(items), dict[Future[Result], int]()
        failure: BaseException | None = None
        try:
            while True:
                for index, item in islice(waiting, 0 if failure else max(most() - len(running), 0)):
                    running[future := Future[Result]()] = index
                    threading.Thread(target=run, args=(future, item), daemon=True).start()
                if not running:
                    break
                for future in wait(running, 0.2, FIRST_COMPLETED).done:  # On Windows, Ctrl-C ends no endless wait.
                    index, failure = running.pop(future), failure or future.exception()
                    if not future.exception():
                        yield index, future.result()
        finally:
            left.set()
        if failure:
            raise failure

    def ask(self, messages: Conversation, options: Sequence[Mapping[str, Any]]) -> bytes:
        """Returns the answer's body. Servers differ in what they refuse, so the `options` are tried in order.

        A later one becomes the rule only once it has helped, since a server may refuse one row for itself.
        """
        import openai

        request, index = {"model": self.model, "messages": messages}, self._options
        while True:
            try:
                body = self._client.post("/chat/completions", body={**request, **options[index]}, cast_to=bytes)
            except openai.APIStatusError as error:
                if error.status_code not in (400, 403, 422) or (index := index + 1) == len(options):
                    raise self._error(error.status_code, error.response.headers.get("Retry-After", "")) from None
            except openai.APIError:
                raise Unanswered from None
            else:
                self._options = max(self._options, index)
                return body

    def _error(self, status: int, retry_after: str) -> Exception:
        """What no later request could escape is a SettingError."""
        # An error may reach a server's client, or a comparison's results, so it does not name the address.
        server, flag = f"The {self.role}'s server", f"--{self.role}"
        if status in (401, 403):
            fix = f"Set {KEYS[self.role]} to a key for {self.model}."
            return SettingError(f"{server} refused access (HTTP {status}).", fix)
        if status in (404, 405):
            fix = f"Correct {flag}, or {flag}-url, which usually ends in /v1."
            return SettingError(f"{server} does not serve {self.model!r} (HTTP {status}).", fix)
        if status < 400:
            return SettingError(f"{server} redirects, and rows are sent nowhere else.", f"Correct {flag}-url.")
        return Unanswered(status, retry_after)
