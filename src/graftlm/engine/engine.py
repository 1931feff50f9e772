"""The engine: the one loop that generates text, for every method and caller.

Callers add requests and call `step` until those have finished, as in vLLM. A step admits waiting requests, has each
running batch's `ModelRunner` compute the next token's scores, and lets each `SearchState` choose from them.
"""

import secrets
import sys
import traceback
import weakref
from collections import Counter, deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from graftlm.config.settings import Decoding
from graftlm.core.cells import Inputs, fingerprint
from graftlm.core.errors import GraftError
from graftlm.core.hardware import is_out_of_memory, release_memory, trim_cache
from graftlm.core.messages import note
from graftlm.engine.backend import Backend, Runtime
from graftlm.engine.budget import Budget, source_slots
from graftlm.engine.map_reduce import MapReduce, parts_of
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
    ran_out: Exception | None = None  # The lack of memory that has just ended its search, which may start again.
    ran_out_alone: bool = False

    def __post_init__(self) -> None:
        # Without a seed too, a search that starts again must write the text that it has begun to stream.
        self.random_stream = secrets.randbits(64) if self.settings.seed is None else self.index
        if self.settings.openings and not self.settings.temperature:  # Lone rows must not all get the first opening.
            self.random_stream = self.index or int(fingerprint(self.row)[:16], 16)
        # With guidance, it has a second sequence in the runner, which has the same text and no inputs.
        self.copies = 1 if self.settings.guidance == 1 else 2
        guide = None if self.part else self.runtime.model.guide(self.row, self.settings)
        self.attempts = guide and Attempts(guide, self.settings)
        parts = parts_of(self.runtime.model, self.row, self.settings)
        self.map_reduce = MapReduce(self.runtime.model, self.row, self.settings, parts) if parts else None
        self._next_search()

    def _next_search(self) -> None:
        """The parts of a long row come before its text, and a text that misses a rule is searched for again."""
        self.read = self.map_reduce.next_row() if self.map_reduce else self.row
        self.mapping = self.map_reduce if self.map_reduce and self.map_reduce.is_mapping else None
        self.source_slots = source_slots(self.runtime, self.read)
        self.searched = settings = (self.mapping or self.attempts or self).settings
        self.batch_rows = self.runtime.model.width(settings)
        # Requests for which this is equal can be admitted together, and can share a search.
        self.search_key: Hashable = self.runtime.model, self.part, bool(self.mapping), settings.model_dump_json()

    @property
    def is_searching(self) -> bool:
        return self.found is None and self.outcome is None and self.ran_out is None

    def places_in(self, budget: Budget) -> int:
        """Returns how many sequences like its own fit. The steps that a text never takes cost the kernel no memory."""
        model, settings = self.runtime.model, self.searched
        steps = usual = model.steps(settings)
        if self.runtime.backend.kernel and not self.part:
            usual = min(steps, max(model.spec.decoding.max_new_tokens, settings.min_new_tokens, self.steps))
        return budget.places(self.source_slots, self.batch_rows // self.copies, steps, usual)

    def tries_again(self) -> bool:
        """Makes what a search has `found` the outcome, unless another search is to go on from it or mend it."""
        texts, self.found = self.found, None
        if self.mapping and texts is not None:
            self.mapping.add(texts[0])
            texts = None
        elif self.attempts and texts is not None:
            texts = self.attempts.after(texts)
        if texts is None:
            self._next_search()
        self.outcome = texts
        return texts is None

    def results(self) -> list[Hypothesis]:
        """Returns a finished request's texts, or raises the error that ended it."""
        if isinstance(self.outcome, Exception):
            raise self.outcome
        return self.outcome or []


@contextmanager
def _failing(requests: Iterable[Request], whole_batch: bool = True) -> Iterator[None]:
    """An error ends these requests, unless they have finished, and no others. A lack of memory concerns their batch."""
    try:
        yield
    except Exception as error:
        if (is_full := is_out_of_memory(error)) and not whole_batch:
            raise
        if isinstance(error, GraftError):  # Its frames hold tensors until a garbage collection, which may be far off.
            traceback.clear_frames(error.__traceback__)
        for request in requests:
            if request.is_searching:
                request.ran_out, request.outcome = (error, None) if is_full else (None, error)


@dataclass
class _SharedSearch:
    """A search, and the request of each of its examples."""

    search: SearchState
    copies: int
    requests: list[Request] = field(default_factory=list)


class RunningBatch:
    """The requests that share a runner's forward pass. They may have different settings, and grafts on one LM."""

    def __init__(self, runner: ModelRunner, runtime: Runtime, beginnings: Beginnings) -> None:
        self.runner, self.runtime, self.beginnings = runner, runtime, beginnings
        self.places = sys.maxsize  # How many sequences fit in its pool, which stays as long as the longest that it had.
        self.groups: dict[Hashable, _SharedSearch] = {}
        self._sequences: list[tuple[Request, int]] = []  # In the runner's order. A null source is copy 1.

    @property
    def requests(self) -> list[Request]:
        return [request for group in self.groups.values() for request in group.requests]

    def add(self, requests: Sequence[Request]) -> None:
        """Runs the prefill of requests that have one `search_key`."""
        model, settings, part = requests[0].runtime.model, requests[0].searched, requests[0].part
        source = replace(model.encode_rows([request.read for request in requests]), beginnings=self.beginnings)
        steps = model.steps(settings)
        decoder: Any = model.method.get_submodule(part)
        group = self.groups.get(requests[0].search_key) or _SharedSearch(
            new_search(settings, model.template, steps, model.device)
            if part
            else decoder.search(source, settings, steps),
            requests[0].copies,
        )
        first_tokens, room = self.runner.add(decoder, source, group.search.rows, steps)
        self._sequences += [(request, 0) for request in requests]
        if group.copies > 1:
            empty = model.preprocessor.tokenize_row({}, settings.prompt)
            null = replace(model.encode_rows([empty] * len(requests)), beginnings=self.beginnings)
            self.runner.add(decoder, null, group.search.rows, steps)
            self._sequences += [(request, 1) for request in requests]
        group.search.add([request.random_stream for request in requests], first_tokens, room)
        if isinstance(group.search, SteeredBeamSearch):
            goals = (model.reader(request.row) if request.settings.steer else None for request in requests)
            group.search.goals = [*group.search.goals, *goals]
        if guides := [request.attempts.guide for request in requests if request.attempts and not request.mapping]:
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
                with _failing(group.requests, whole_batch=False):
                    shape = (group.copies, *group.search.last.shape)
                    group.search.step(logprobs.unflatten(0, shape)[0], *scores.unflatten(0, shape))
        for group in groups:
            with _failing(group.requests, whole_batch=False):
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
            elif request.stream and not request.mapping:
                settled = search.settled(place)
                attempts = request.attempts
                if not (attempts and attempts.texts and request.settings.n > 1):  # Those are mended one by one.
                    request.settled = attempts.guide.settled(settled) if attempts else settled


class Engine:
    """Continuous batching over any number of models. It is not thread-safe."""

    def __init__(self, max_rows: int, serving: bool = False, in_bulk: bool = False, fills_room: bool = False) -> None:
        """`max_rows` counts every beam of the running requests. One that is beyond it or the `Budget` runs alone.

        When `serving`, requests are admitted one by one, so that one which cannot start fails no other, and the
        results are looked at after every step. With `in_bulk`, they wait until several can start together.
        `fills_room` lets a batch take more memory than usual to reach `max_rows`.
        """
        self.max_rows, self.serving, self.in_bulk, self.fills_room = max_rows, serving, in_bulk, fills_room
        self.row_limit = max_rows  # It is lower once memory has run out.
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self._batches: dict[Hashable, RunningBatch] = {}
        self._budgets = weakref.WeakKeyDictionary[Backend, Budget]()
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
        """Advances every running request, and returns them. Those that have finished or failed have an `outcome`.

        Those for which memory runs out go back to the queue instead, and start again in a batch of half the size.
        """
        self._admit()
        self._step_batches()
        stepped = self.running
        if not all(request.is_searching for request in stepped):
            self._compact()  # If it fails, it ends more of them.
        self.running = [request for request in stepped if request.is_searching]
        if any(request.ran_out for request in stepped):
            stepped = self._halve(stepped)
        for request in stepped:
            if self.serving and request.found is not None:  # The memory that a server lacked may be back.
                self.row_limit = min(self.row_limit + 1, self.max_rows)
            try:
                if request.found is not None and request.tries_again():
                    self.waiting.appendleft(request)
            except Exception as error:
                request.outcome = error
        if not len(self):
            self.row_limit = self.max_rows
        return stepped

    def close(self) -> None:
        """Gives the idle runners back to their backends, for the next job."""
        for key, batch in list(self._batches.items()):
            if not batch.groups:
                del self._batches[key]
                batch.runtime.backend.release(batch.runner)

    def _step_batches(self) -> None:
        for batch in (batch for batch in self._batches.values() if batch.groups):
            with _failing(batch.requests), batch.runtime.model.running():
                batch.step(1 if self.serving else batch.runner.steps_per_poll)
                trim_cache(batch.runtime.model.device)

    def _halve(self, stepped: list[Request]) -> list[Request]:
        """Queues the requests that ran out of memory again, and returns the others.

        A lone one fails only the second time, since at first it may have had a pool for many.
        """
        first = stepped[0]
        if len(stepped) == 1 and first.ran_out_alone:
            first.outcome, first.ran_out, self.row_limit = first.ran_out, None, self.max_rows
            return stepped
        first.ran_out_alone |= len(stepped) == 1
        again = [request for request in stepped if request.ran_out]
        for request in reversed(again):
            request.ran_out = None
            self.waiting.appendleft(request)
        self.row_limit = max(1, sum(request.batch_rows for request in stepped) // 2)
        self._batches = {key: batch for key, batch in self._batches.items() if batch.groups}
        release_memory(first.runtime.model.device)
        if len(stepped) > 1:
            note(f"Memory ran out, so the rows are now written {max(1, len(stepped) // 2)} at a time.")
        return [request for request in stepped if request not in again]

    def _admit(self) -> None:
        if not self._batches:  # The free memory is measured while no cache takes any of it.
            self._budgets.clear()
        count = self._admissible() if self.waiting else 0
        # No row can join the plain runner's batch, so the next batch starts when the last has ended. On the other
        # runners, rows take the places of finished ones a few at a time, since a prefill is quicker in bulk.
        is_few = count < min(len(self.waiting), (len(self.running) + count) / 8)
        if count and self.in_bulk and self.running and (is_few or self._is_plain(self.waiting[0])):
            return
        while count:
            requests = [self.waiting.popleft()]
            while len(requests) < count and not self.serving and self.waiting[0].search_key == requests[0].search_key:
                requests.append(self.waiting.popleft())
            self.running += requests
            with _failing(requests), requests[0].runtime.model.running():
                self._batch_for(requests).add(requests)
            self._compact()
            count = 0 if requests[0].ran_out else count - len(requests)

    def _admissible(self) -> int:
        """Counts the first waiting requests that fit beside the running ones, by their rows and by their bytes."""
        places = {key: batch.places for key, batch in self._batches.items()}
        taken, rows, share = Counter[Hashable](), 0, 0.0
        for index, request in enumerate(chain(self.running, self.waiting)):
            key = self._padded_with(request)
            share -= taken[key] / places.get(key, 1)
            own = self._places_for(request)
            places[key], taken[key] = min(own, places.get(key, own)), taken[key] + request.copies
            share, rows = share + taken[key] / places[key], rows + request.batch_rows
            if index >= max(1, len(self.running)) and (rows > self.row_limit or round(share, 9) > 1):
                return index - len(self.running)
        return len(self.waiting)

    def _places_for(self, request: Request) -> int:
        if (backend := request.runtime.backend) not in self._budgets:
            self._budgets[backend] = Budget(backend, self.fills_room)
        return request.places_in(self._budgets[backend])

    def _is_plain(self, request: Request) -> bool:
        return bool(request.part or request.runtime.backend.why_plain(self.serving))

    def _padded_with(self, request: Request) -> Hashable:
        """Requests for which this is equal each take as much memory as the largest of them."""
        if self._is_plain(request):
            return request if self.serving else request.search_key
        return request if request.runtime.backend.kernel else (request.runtime.backend, request.searched.width)

    def _batch_for(self, requests: Sequence[Request]) -> RunningBatch:
        first = requests[0]
        backend, rows = first.runtime.backend, first.searched.width
        beginnings = backend.beginnings or self._beginnings
        if self._is_plain(first):
            return self._batches.setdefault(first, RunningBatch(PlainRunner(), first.runtime, beginnings))
        key = backend, None if backend.kernel else rows
        places = min(max(1, self.row_limit // rows), *map(self._places_for, requests))
        if key not in self._batches:
            # With guidance, one request takes two places.
            runner = backend.fast_runner(max(2 if self.serving else first.copies, places), rows, self.serving)
            self._batches[key] = RunningBatch(runner, first.runtime, beginnings)
        batch = self._batches[key]
        batch.places = min(batch.places, places)
        return batch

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
