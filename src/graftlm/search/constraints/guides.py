"""Makes a search obey the guide of each of its examples, which depends on the row and on the text so far."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from graftlm.facts.words import ends_with_mark
from graftlm.search.constraints.grammar import TokenIds
from graftlm.search.constraints.guide import Guide, GuideState, Violation
from graftlm.search.constraints.parts import Part
from graftlm.search.search import Proposals, Sampler, SearchState, sampling_weights

MARGIN = 4.0  # In nats. A token this far behind the best may not stand in for a dead end, or end a sentence early.
# What a text pays that cannot go on, if it has a sentence to fall back on and if it has none.
DEAD_END_COST, FAILURE_COST = 1e3, 1e4
# The same where another attempt will follow, which is better than a text that is this much less likely.
SHORTENING_COST, REWRITING_COST = 6.0, 15.0
SPARE, MOST_TRIED, REDRAWN, LONGEST_JUMP = 6, 1024, 40, 16  # Numbers of tokens.
_JSON_CLOSERS = (b'"', b"}", b"]", b",")

ScoredTokens = list[tuple[int, float]]


class Guides:
    def __init__(self, search: SearchState) -> None:
        self.search, self.guides = search, list[Guide]()
        self.states: list[list[GuideState | None]] = []  # By example and row. A row that has ended has none.
        self._end_logprobs: list[list[float]] = []
        self._logprobs = torch.empty(0)

    def add(self, guides: Sequence[Guide]) -> None:
        live = 1 if self.search.settings.has_beams else self.search.rows
        self.guides += guides
        self.states += [[GuideState() if row < live else None for row in range(self.search.rows)] for _ in guides]

    def keep(self, places: Sequence[int]) -> None:
        self.guides = [self.guides[place] for place in places]
        self.states = [self.states[place] for place in places]

    def _live(self) -> Iterator[tuple[int, int, Guide, GuideState]]:
        for place, (guide, states) in enumerate(zip(self.guides, self.states, strict=True)):
            yield from ((place, row, guide, state) for row, state in enumerate(states) if state)

    def mask(self, logprobs: Tensor, scores: Tensor) -> Tensor:
        """Bars what the grammars and the choices bar. They overrule the search's other settings."""
        self._logprobs, masked = logprobs, scores
        self._end_logprobs = logprobs[..., self.search.detokenizer.end_token].tolist()
        for place, row, guide, state in self._live():
            forced, part = guide.forced(state), guide.part(state)
            if part and not (forced or part.choices or part.grammar or part.terminator):
                continue
            masked = scores.clone() if masked is scores else masked
            own, raw = masked[place, row], logprobs[place, row]
            if forced or not part or part.choices:
                tokens = list(forced[:1] or {rest[0] for rest in guide.choices(state)})
                values = raw[tokens] if forced else own[tokens].where(own[tokens] > -torch.inf, raw[tokens])
                own.fill_(-torch.inf)[tokens] = values.clamp(min=-DEAD_END_COST)
            else:
                self._mask_value(guide, state, part, own, raw)
        return masked

    def _mask_value(self, guide: Guide, state: GuideState, part: Part, scores: Tensor, logprobs: Tensor) -> None:
        """A model that has not learned this form ends its text as it knows how to. A closer gets that score."""
        end_score = scores[[guide.end_token, part.closing[0]]].max()
        closers = [part.closing[0]]
        barred = None
        if part.grammar:
            cursor, ids = guide.cursor(state)
            barred = cursor.barred(ids)[: len(scores)].to(scores.device)
            if part.rules.is_json:
                closers += [guide.vocabulary.first_token(data) or closers[0] for data in _JSON_CLOSERS]
                # It may also try to close a string with a token that closes too much, such as `"}`.
                quotes = guide.vocabulary.quotes.to(scores.device)
                too_wide = scores[quotes].masked_fill(~barred[quotes], -torch.inf)
                end_score = torch.cat([too_wide, end_score[None]]).logsumexp(0)
                # A model of prose is lost inside JSON, and would add sentence after sentence to a string.
                if part.rules.is_punctuated and part.field.kind == "text" and ends_with_mark(state.text):
                    end_score += MARGIN
            if scores.masked_fill_(barred, -torch.inf).max() == -torch.inf:
                scores.copy_(logprobs.masked_fill(barred, -torch.inf))
        if (closer := next((token for token in closers if barred is None or not barred[token]), None)) is not None:
            scores[closer] = torch.maximum(scores[closer], end_score)
        if scores.max() == -torch.inf:
            scores[guide.end_token] = -FAILURE_COST

    def propose(self, scores: Tensor, count: int, with_required: bool = False) -> Proposals:
        """Returns each row's best `count` tokens that obey. `with_required` adds those of missing phrases first."""
        best = scores.topk(min(count + SPARE, scores.shape[2]))
        tokens, values = best.indices.tolist(), best.values.tolist()
        is_last = (self.search.length + 1 >= self.search.limit).tolist()
        rows: list[list[tuple[int, float, bool, int]]] = [[] for _ in range(scores.shape[0] * scores.shape[1])]
        for place, row, guide, state in self._live():
            own, part = scores[place, row], guide.part(state)
            required = _required(guide, state, own) if with_required and part and part.may_fail else {}
            ranked = list(zip(tokens[place][row], values[place][row], strict=True))
            allowed = required | dict(self._allowed(place, row, ranked, own, count, may_be_none=bool(required)))
            is_cut = bool(is_last[place] and part and (part.terminator or part.grammar or part.may_fail))
            for token, value in allowed.items():
                cost = DEAD_END_COST if is_cut and token != guide.end_token else 0
                unmet = guide.unmet(state, token) if with_required else 0
                rows[place * scores.shape[1] + row].append((token, value - cost, token in required, unmet))
        width = max([min(count, scores.shape[2]), *map(len, rows)])
        padded = (entry for entries in rows for entry in entries + [(0, -torch.inf, False, 0)] * (width - len(entries)))
        columns = zip(zip(*padded, strict=True), (torch.long, scores.dtype, torch.bool, torch.long), strict=True)
        return Proposals(*(scores.new_tensor(each, dtype=kind).view(*scores.shape[:2], -1) for each, kind in columns))

    def _allowed(
        self, place: int, row: int, ranked: ScoredTokens, scores: Tensor, count: int, may_be_none: bool = False
    ) -> ScoredTokens:
        """Takes a row's best tokens. If the text cannot go on, it returns the end token with a penalty."""
        guide, state = self.guides[place], self.states[place][row]
        assert state is not None
        if guide.is_closed(state):
            return [(token, value) for token, value in ranked[:count] if value > -torch.inf]
        allowed, dead_end = _filter(guide, state, ranked, count)
        for more in (scores, self._logprobs[place, row]):  # The other settings give way before a rule does.
            if not allowed and dead_end is None and (more is scores or not guide.parts[len(state.ends)].grammar):
                allowed, dead_end = _filter(guide, state, _top(more, MOST_TRIED), count)
        if allowed or may_be_none:
            return allowed
        after = state if dead_end is None else guide.advance(state, dead_end, self._end_logprobs[place][row])
        guide.dead_ends[state.ids] = after = after if after.ends == state.ends else state
        # A steered search counts the facts of the whole text, so it would not see what a shorter one loses.
        if dead_end is None or self.search.settings.steers:
            return [(guide.end_token, -(DEAD_END_COST if after.fallback else FAILURE_COST))]
        return [(guide.end_token, -(SHORTENING_COST if after.fallback else REWRITING_COST))]

    def redraw(self, chosen: Tensor, scores: Tensor) -> Tensor:
        """Replaces each of the tokens [B, G] that breaks a rule, by a new draw among the likeliest that do not."""
        tokens, settings = chosen.tolist(), self.search.settings
        for place, row, guide, state in self._live():
            token, own = tokens[place][row], scores[place, row]
            if guide.is_closed(state) or (not guide.violation(state, token) and own[token] > -FAILURE_COST):
                continue
            allowed, values = zip(*self._allowed(place, row, _top(own, REDRAWN), own, REDRAWN), strict=True)
            tokens[place][row] = allowed[0]
            if isinstance(self.search, Sampler) and settings.temperature:
                rng = random.Random(float(self.search.draws[place, len(state.ids), row]))
                tokens[place][row] = rng.choices(allowed, sampling_weights(torch.tensor(values), settings).tolist())[0]
        return chosen.new_tensor(tokens)

    def advance(self) -> None:
        """Follows the step that the search has just taken."""
        search = self.search
        steps = zip(search.parents.tolist(), search.last.tolist(), (search.sums > -torch.inf).tolist(), strict=True)
        for place, (guide, before, step) in enumerate(zip(self.guides, self.states, steps, strict=True)):
            self.states[place] = [
                guide.advance(state, token, self._end_logprobs[place][parent])
                if (state := before[parent]) and is_live and token != guide.end_token
                else None
                for parent, token, is_live in zip(*step, strict=True)
            ]
            if search.settings.has_beams and len(guide.parts) > 1:
                self._settle_values(place)

    def _settle_values(self, place: int) -> None:
        """Keeps only the likeliest value before a text. Beams would otherwise prefer a label whose texts are dull."""
        guide, states = self.guides[place], self.states[place]
        last_text = max((at for at, part in enumerate(guide.parts) if part.field.kind == "text"), default=0)
        for index in (at for at, part in enumerate(guide.parts[:last_text]) if part.field.kind != "text"):
            rivals = defaultdict[TokenIds, dict[TokenIds, list[int]]](dict)  # The rows, by their start and value.
            for row, state in enumerate(states):
                if state and len(state.ends) > index:
                    start = guide.start(state, index)
                    rivals[state.ids[:start]].setdefault(state.ids[start : state.ends[index]], []).append(row)
            for before, labels in (item for item in rivals.items() if len(item[1]) > 1):
                own = self.search.logprobs[place, :, len(before) :]
                scores = {label: float(own[rows[0], : len(label)].sum()) for label, rows in labels.items()}
                for row in (row for label in sorted(scores, key=scores.__getitem__)[:-1] for row in labels[label]):
                    states[row] = None
                    self.search.sums[place, row] = -torch.inf

    def runs(self) -> list[list[list[int]]]:
        """Returns the tokens [G, K] that are forced on each example's rows next, as many for each row."""
        search, runs = self.search, list[list[list[int]]]()
        rooms = (search.limit - search.length - 1).tolist()
        for guide, states, room in zip(self.guides, self.states, rooms, strict=True):
            jumps = all(guide.forced(state) for state in states if state) and not search.settings.has_stops
            found = [guide.run(state, min(room, LONGEST_JUMP)) if state and jumps else None for state in states]
            shortest = min((run for run in found if run is not None), key=len, default=[])
            runs.append([(run or shortest)[: len(shortest)] for run in found])
        return runs

    def jump(self, place: int, runs: Sequence[Sequence[int]]) -> None:
        for row, run in enumerate(runs):
            for token in run:
                if state := self.states[place][row]:
                    self.states[place][row] = self.guides[place].advance(state, token)


def _top(scores: Tensor, count: int) -> ScoredTokens:
    values, tokens = scores.topk(min(count, len(scores)))
    return list(zip(tokens.tolist(), values.tolist(), strict=True))


def _required(guide: Guide, state: GuideState, scores: Tensor) -> dict[int, float]:
    """Returns the allowed tokens that would start or continue a missing phrase, with their scores."""
    wanted = [] if guide.forced(state) else guide.required(state)
    found = {token: float(scores[token]) for token in wanted if not guide.violation(state, token)}
    return {token: value for token, value in found.items() if value > -torch.inf}


def _filter(guide: Guide, state: GuideState, ranked: ScoredTokens, count: int) -> tuple[ScoredTokens, int | None]:
    """Returns the tokens that may follow, and the model's first choice if that leads to a dead end."""
    allowed, dead_end, best = ScoredTokens(), None, None
    is_limited = guide.parts[len(state.ends)].rules.max_chars
    for token, value in ranked:
        is_unlikely = best is not None and value < best - MARGIN
        if len(allowed) == count or not value > -FAILURE_COST or (is_unlikely and dead_end is not None):
            break
        if (violation := guide.violation(state, token)) is Violation.BARRED:
            continue
        if best is None:
            best, dead_end = value, token if violation else None
        if not (violation or (is_limited and is_unlikely and guide.ends_sentence(token))):
            allowed.append((token, value))
    return allowed, dead_end
