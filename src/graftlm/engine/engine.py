"""The engine: the one loop that generates text, for every method and caller.

Callers add requests and call `step` until those have finished, as in vLLM. A step admits waiting requests, has each
running batch's `ModelRunner` compute the next token's scores, and lets each `SearchState` choose from them.
"""

import traceback
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from graftlm.config.settings import Decoding
from graftlm.core.cells import Inputs
from graftlm.core.errors import GraftError
from graftlm.core.hardware import trim_cache
from graftlm.engine.backend import Runtime
from graftlm.engine.runners.base import ModelRunner
from graftlm.engine.runners.plain import PlainRunner
from graftlm.lm.beginnings import Beginnings
from graftlm.search.constraints.attempts import Attempts
from graftlm.search.constraints.guides import Guides
from graftlm.search.scoring import NotNumbers
from graftlm.search.search import Hypothesis, SearchState, new_search
from graftlm.search.steering import SteeredBeamSearch


@dataclass(eq=False)
class Request:
    """One row to generate for. The engine fills in the fields from `steps` on."""

    runtime: Runtime
    row: Inputs
    settings: Decoding
    index: int = 0  # Together with the seed, it picks the row's random numbers.
    part: str = ""  # The path of a decoder inside the method, which is then searched without the rest.
    stream: bool = False
    steps: int = 0
    settled: Sequence[Sequence[int]] = ()  # When streaming: the tokens that its first results are sure to start with.
    found: list[Hypothesis] | None = None  # The texts of a search that has just ended, which may be tried again.
    outcome: list[Hypothesis] | Exception | None = None  # It is set only once it is final, since other threads read it.

    def __post_init__(self) -> None:
        guide = None if self.part else self.runtime.model.guide(self.row, self.settings)
        self.attempts = guide and Attempts(guide, self.settings)
        self._search_with(self.attempts.settings if self.attempts else self.settings)

    def _search_with(self, settings: Decoding) -> None:
        self.searched = settings  # A text that misses a rule is searched for again, with other settings.
        self.batch_rows = self.runtime.model.width(settings)
        # Requests for which this is equal can be admitted together, and can share a search.
        self.search_key: Hashable = self.runtime.model, self.part, settings.model_dump_json()

    @property
    def is_searching(self) -> bool:
        return self.found is None and self.outcome is None

    def tries_again(self) -> bool:
        """Makes what a search has `found` the outcome, unless another search is to mend it."""
        texts, self.found = self.found, None
        if self.attempts and texts is not None:
            texts = self.attempts.after(texts)
            self._search_with(self.attempts.settings)
        self.outcome = texts
        return texts is None

    def results(self) -> list[Hypothesis]:
        """Returns a finished request's texts, or raises the error that ended it."""
        if isinstance(self.outcome, Exception):
            raise self.outcome
        return self.outcome or []


@contextmanager
def _failing(requests: Iterable[Request]) -> Iterator[None]:
    """An error ends these requests, unless they have finished, and no others."""
    try:
        yield
    except Exception as error:
        if isinstance(error, GraftError):  # Its frames hold tensors until a garbage collection, which may be far off.
            traceback.clear_frames(error.__traceback__)
        for request in requests:
            request.outcome = error if request.is_searching else request.outcome


@dataclass
class _SharedSearch:
    """A search, and the request of each of its examples."""

    search: SearchState
    requests: list[Request] = field(default_factory=list)

    @property
    def copies(self) -> int:
        """With guidance, each request has a second sequence in the runner, which has the same text and no inputs."""
        return 1 if self.search.settings.guidance == 1 else 2


class RunningBatch:
    """The requests that share a runner's forward pass. They may have different settings, and grafts on one LM."""

    def __init__(self, runner: ModelRunner, runtime: Runtime, beginnings: Beginnings) -> None:
        self.runner, self.runtime, self.beginnings = runner, runtime, beginnings
        self.groups: dict[Hashable, _SharedSearch] = {}
        self._sequences: list[tuple[Request, int]] = []  # In the runner's order. A null source is copy 1.

    @property
    def requests(self) -> list[Request]:
        return [request for group in self.groups.values() for request in group.requests]

    def add(self, requests: Sequence[Request]) -> None:
        """Runs the prefill of requests that have one `search_key`."""
        model, settings, part = requests[0].runtime.model, requests[0].searched, requests[0].part
        source = replace(model.encode_rows([request.row for request in requests]), beginnings=self.beginnings)
        steps = model.steps(settings)
        decoder: Any = model.method.get_submodule(part)
        group = self.groups.get(requests[0].search_key) or _SharedSearch(
            new_search(settings, model.template, steps, model.device)
            if part
            else decoder.search(source, settings, steps)
        )
        first_tokens, room = self.runner.add(decoder, source, group.search.rows, steps)
        self._sequences += [(request, 0) for request in requests]
        if group.copies > 1:
            null = replace(model.encode_rows([{}] * len(requests)), beginnings=self.beginnings)
            self.runner.add(decoder, null, group.search.rows, steps)
            self._sequences += [(request, 1) for request in requests]
        group.search.add([request.index for request in requests], first_tokens, room)
        if isinstance(group.search, SteeredBeamSearch):
            goals = (model.reader(request.row) if request.settings.steer else None for request in requests)
            group.search.goals = [*group.search.goals, *goals]
        if guides := [request.attempts.guide for request in requests if request.attempts]:
            group.search.guides = group.search.guides or Guides(group.search)
            group.search.guides.add(guides)
        group.requests += requests
        self.groups[requests[0].search_key] = group

    def compact(self) -> None:
        """Drops the finished requests, and puts the runner's sequences in the order in which `step` feeds them."""
        for key, group in list(self.groups.items()):
            places = [place for place, request in enumerate(group.requests) if request.is_searching]
            if not places:
                del self.groups[key]
            elif len(places) < len(group.requests):
                group.search.keep(places)
                group.requests = [group.requests[place] for place in places]
        groups = self.groups.values()
        wanted = [(request, copy) for group in groups for copy in range(group.copies) for request in group.requests]
        if wanted != self._sequences:
            place_of = {sequence: place for place, sequence in enumerate(self._sequences)}
            self.runner.keep([place_of[sequence] for sequence in wanted])
            self._sequences = wanted

    def step(self, count: int) -> None:
        """Takes up to `count` steps without waiting for the device, and then looks for finished requests."""
        groups = list(self.groups.values())
        is_guided = any(group.search.guides for group in groups)  # The host then reads every step's tokens anyway.
        count = max(1, min(1 if is_guided else count, *(group.search.steps - group.search.longest for group in groups)))
        for _ in range(count):
            searches = [group.search for group in groups for _ in range(group.copies)]
            tokens = torch.cat([search.last.flatten() for search in searches])
            parents = torch.cat([search.parents.flatten() for search in searches])
            outputs = (self._jump(groups, tokens, parents) if is_guided else None) or self.runner.step(tokens, parents)
            sizes = [group.copies * group.search.last.numel() for group in groups]
            for group, logprobs, scores in zip(groups, *(output.split(sizes) for output in outputs), strict=True):
                with _failing(group.requests):
                    shape = (group.copies, *group.search.last.shape)
                    group.search.step(logprobs.unflatten(0, shape)[0], *scores.unflatten(0, shape))
        for group in groups:
            with _failing(group.requests):
                self._poll(group, count)

    def _jump(self, groups: list[_SharedSearch], tokens: Tensor, parents: Tensor) -> tuple[Tensor, Tensor] | None:
        """Jump-forward decoding: reads the tokens that rules force in the same pass as the step, if there are any."""
        sequences = []
        for group in groups:
            search = group.search
            found = search.guides.runs() if search.guides else [[[]] * search.rows] * len(group.requests)
            sequences += [(group, copy, *example) for copy in range(group.copies) for example in enumerate(found)]
        counts = self.runner.jump_sizes([len(run[0]) for *_, run in sequences])
        if not any(counts):
            return None
        runs = [tokens.new_tensor(run)[:, :count] for (*_, run), count in zip(sequences, counts, strict=True)]
        logprobs, forced = self.runner.jump(tokens, parents, runs)
        for (group, copy, place, _), run, own in zip(sequences, runs, forced, strict=True):
            if run.numel() and not copy:
                group.search.jump(place, run, own)
        return logprobs, logprobs

    def _poll(self, group: _SharedSearch, steps: int) -> None:
        search = group.search.poll()
        flags = zip(group.requests, search.done.tolist(), search.failed.tolist(), strict=True)
        for place, (request, done, failed) in enumerate(flags):
            request.steps += steps
            if request.outcome is not None:
                continue
            if failed:
                request.outcome = NotNumbers()
            elif done:
                request.found = search.results(place)
            elif request.stream:
                settled = search.settled(place)
                attempts = request.attempts
                if not (attempts and attempts.texts and request.settings.n > 1):  # Those are mended one by one.
                    request.settled = list(map(attempts.guide.settled, settled)) if attempts else settled


class Engine:
    """Continuous batching over any number of models. It is not thread-safe."""

    def __init__(self, max_rows: int, serving: bool = False) -> None:
        """`max_rows` counts every beam of the running requests. A request that is wider than that runs alone.

        When `serving`, requests are admitted one by one, so that one which cannot start fails no other, and the
        results are looked at after every step.
        """
        self.max_rows, self.serving = max_rows, serving
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self._batches: dict[Hashable, RunningBatch] = {}
        self._beginnings = Beginnings()  # For a backend whose weights may change after this job.

    def __len__(self) -> int:
        """The number of unfinished requests."""
        return len(self.waiting) + len(self.running)

    def add_request(self, request: Request) -> None:
        self.waiting.append(request)

    def abort_request(self, request: Request, reason: Exception) -> None:
        request.outcome = reason
        (self.waiting if request in self.waiting else self.running).remove(request)
        self._compact()

    def step(self) -> list[Request]:
        """Advances every running request, and returns them. Those that have finished or failed have an `outcome`."""
        while requests := self._next_to_admit():
            self.running += requests
            with _failing(requests), requests[0].runtime.model.running():
                self._batch_for(requests[0]).add(requests)
            self._compact()
        for batch in (batch for batch in self._batches.values() if batch.groups):
            with _failing(batch.requests), batch.runtime.model.running():
                batch.step(1 if self.serving else batch.runner.steps_per_poll)
                trim_cache(batch.runtime.model.device)
        stepped = self.running
        if not all(request.is_searching for request in stepped):
            self._compact()  # If it fails, it ends more of them.
        self.running = [request for request in stepped if request.is_searching]
        for request in stepped:
            try:
                if request.found is not None and request.tries_again():
                    self.waiting.appendleft(request)
            except Exception as error:
                request.outcome = error
        return stepped

    def close(self) -> None:
        """Gives the idle runners back to their backends, for the next job."""
        for key, batch in list(self._batches.items()):
            if not batch.groups:
                del self._batches[key]
                batch.runtime.backend.release(batch.runner)

    def _next_to_admit(self) -> list[Request]:
        """Takes the first waiting requests that fit the batch and can share a prefill."""
        requests = list[Request]()
        taken = sum(request.batch_rows for request in self.running)
        while self.waiting and (not taken or taken + self.waiting[0].batch_rows <= self.max_rows):
            if requests and (self.serving or self.waiting[0].search_key != requests[0].search_key):
                break
            requests.append(self.waiting.popleft())
            taken += requests[-1].batch_rows
        return requests

    def _batch_for(self, request: Request) -> RunningBatch:
        backend, rows = request.runtime.backend, request.searched.width
        beginnings = backend.beginnings or self._beginnings
        if request.part or backend.why_plain(self.serving):
            return self._batches.setdefault(request, RunningBatch(PlainRunner(), request.runtime, beginnings))
        key = backend, None if backend.kernel else rows
        if key not in self._batches:
            # With guidance, one request takes two places.
            places = max(2 if self.serving else request.batch_rows // rows, self.max_rows // rows)
            self._batches[key] = RunningBatch(
                backend.fast_runner(places, rows, self.serving), request.runtime, beginnings
            )
        return self._batches[key]

    def _compact(self) -> None:
        for key, batch in list(self._batches.items()):
            intact = False
            with _failing(batch.requests), batch.runtime.model.running():
                batch.compact()
                intact = True
            if not intact or (not batch.groups and isinstance(batch.runner, PlainRunner)):
                del self._batches[key]
        if self.serving:  # A job keeps its empty runner, since more of its rows may follow.
            self.close()
