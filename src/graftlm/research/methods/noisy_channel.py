"""Noisy channel (Yee et al. 2019; Yu et al. 2017): a direct model proposes, and a channel and the LM rescore."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from graftlm.config.settings import Decoding
from graftlm.lm.causal import LanguageModel
from graftlm.methods.base import CustomStage, InputSpec, MethodSpec, Train, methods
from graftlm.methods.lm_decoder import HeadState
from graftlm.research.methods.channels import Channel, LabelChannel, Latent, Seq2Seq
from graftlm.research.methods.reranking import WEIGHTS, tune_weights
from graftlm.research.methods.scratch import OnScratch, Scratch, ScratchOptions, prior_states, start_prior
from graftlm.search.interface import Prediction, Source, Targets
from graftlm.search.scoring import require_numbers, token_logprobs
from graftlm.search.search import Hypothesis, SearchState, take_rows

PATIENCE = 6  # How many steps the latent search goes on after its best finished text.


@methods.register("noisy-channel")
class NoisyChannel(OnScratch):
    class Options(ScratchOptions):
        search: Literal["rerank", "online", "latent"] = "rerank"
        """Judge whole texts; or each token; or each token, with a channel that aligns the source to the text."""
        candidates: int = Field(default=50, ge=1, le=1024)
        """Texts that are reranked, and the most that the latent search holds."""
        proposals: int = Field(default=10, ge=1)
        """Tokens that each text proposes in the online and latent searches."""
        channel_weight: float | None = Field(default=None, ge=0)
        """The weight of the channel's score. By default it is tuned on the validation data."""
        lm_weight: float | None = Field(default=None, ge=0)
        """The weight of the LM's score. By default it is tuned too."""
        length_weight: float | None = Field(default=None, ge=0)
        """How much a longer text is favoured. By default it is tuned too."""
        tuning_metric: Literal["bleu", "rouge1", "rouge2", "rougeL", "rougeLsum"] = "bleu"
        """What the weights are tuned for."""
        tuning_rows: int = Field(default=200, ge=1)
        """On how many validation examples."""
        channel_vocabulary: int = Field(default=8000, ge=1)
        """The channel tells this many of the commonest source tokens apart."""

    weights: Tensor

    @classmethod
    def method_spec(cls, options: Options) -> MethodSpec:
        tuning = CustomStage(f"tune {', '.join(WEIGHTS)}", tune_weights)
        return MethodSpec(
            stages=(Train("direct"), Train("channel", only="channel"), tuning),
            tunings=("frozen",),
            scratch_width=options.width,
            decoding={} if options.search == "rerank" else {"beams": 5},
            all_read="the channel gives a probability to the inputs' tokens or labels",
        )

    def __init__(self, lm: LanguageModel, options: Options, input_spec: InputSpec) -> None:
        super().__init__(lm, options, input_spec)
        self.direct = Scratch(lm, options, input_spec)
        self.channel: Channel
        if len(input_spec.labels) == len(input_spec.names):
            self.channel = LabelChannel(lm.vocabulary_size, input_spec.labels, options)
        elif options.search == "latent":
            self.channel = Latent(lm.vocabulary_size, options.channel_vocabulary, options.width)
        else:
            self.channel = Seq2Seq(lm.vocabulary_size, options.channel_vocabulary, options)
        weights = WEIGHTS | options.model_dump(include=set(WEIGHTS), exclude_none=True)
        self.register_buffer("weights", torch.tensor(list(weights.values())))

    def calibrate(self, sources: Iterable[Sequence[int]]) -> None:
        self.channel.calibrate(sources)

    @property
    def decoder(self) -> Scratch:
        return self.direct

    def features(self, source: Source, examples: Sequence[int], texts: Sequence[Hypothesis]) -> Tensor:
        """Returns [N, 5]: the direct, channel and LM log-probabilities, the text's length and the source's."""
        targets, end = Targets([text.tokens for text in texts], examples), self.input_spec.template.end_token
        ended = Targets([ids if ids[-1] == end else [*ids, end] for ids in targets.ids], examples)
        prediction = Prediction((prior_states(self.lm, source, targets),), self.lm.logits)
        prior = token_logprobs(prediction, targets, self.lm.vocabulary_size).split([len(ids) for ids in targets.ids])
        channel, sizes = self.channel.likelihoods(source, ended).tolist(), self.channel.sizes(source)
        rows = zip(texts, channel, prior, examples, strict=True)
        return self.weights.new_tensor([[t.score, c, float(p.sum()), len(t.tokens), sizes[i]] for t, c, p, i in rows])

    def combine(self, features: Sequence[Tensor], weights: Tensor, finished: bool = True) -> Tensor:
        direct, channel, prior, length, size = features
        others = weights[0] * channel + weights[1] * prior
        if self.options.search == "rerank":
            return (direct + others) / length ** weights[2]
        if self.options.search == "online":
            return (direct / length + others / size) / length ** (weights[2] * finished)
        return direct + others + weights[2] * length

    def rows_per_example(self, settings: Decoding) -> int:
        return max(self.options.candidates, settings.width)

    def proposing(self, settings: Decoding) -> Decoding:
        """Returns the settings that give the texts to rerank: a wide beam, or with a temperature, samples."""
        return settings.replace(n=self.rows_per_example(settings))

    def search(self, source: Source, settings: Decoding, steps: int) -> SearchState:
        is_guided = settings.rules or self.input_spec.template.frame.fields
        if self.options.search == "rerank" or settings.temperature or is_guided:
            search = super().search(source, self.proposing(settings), steps)
        else:
            search = RescoredBeamSearch(self, source, settings, steps)

        def rerank(example: int, texts: list[Hypothesis]) -> list[Hypothesis]:
            scores = self.combine(self.features(source, [example] * len(texts), texts).unbind(1), self.weights)
            return [texts[index] for index in scores.argsort(descending=True, stable=True)[: settings.n].tolist()]

        search.rerank = rerank
        return search


class ChannelRescorer:
    """Follows the rows of a search, which it numbers from 0 across all examples."""

    def __init__(self, method: NoisyChannel, source: Source, steps: int) -> None:
        self.method = method
        self.prefixes = method.channel.prefix_scorer(source, method.input_spec.template.end_token)
        decoder, room = start_prior(method.lm, source, steps)
        self.prior, self.length = HeadState(method.lm.logits, [decoder], room), 1
        self.sizes = method.weights.new_tensor(method.channel.sizes(source))
        self.sums = torch.zeros_like(self.sizes)

    def extend(self, rows: Tensor, tokens: Tensor, sums: Tensor) -> Tensor:
        """Scores C candidates, each a row, its next token, and the direct model's score with that token.

        It returns [C, K]. Each of the K scores keeps a beam of its own, and the last is that of the whole source.
        """
        prior = self.sums[rows] + self.prior.logprobs[rows, tokens]
        self.candidates = rows, tokens, prior
        channel, length = self.prefixes.extend(rows, tokens), sums.new_tensor(self.length)
        features = sums[:, None], channel, prior[:, None], length, self.sizes[rows, None]
        return self.method.combine(features, self.method.weights, finished=False)

    def keep(self, candidates: Tensor) -> None:
        """Makes the candidates [B', G'] of the last `extend` the new rows."""
        rows, tokens, sums = (part[candidates] for part in self.candidates)
        self.sizes, self.sums, self.length = self.sizes[rows.flatten()], sums.flatten(), self.length + 1
        self.prefixes.keep(candidates)
        self.prior.select(rows)
        self.prior.step(tokens.flatten())


class RescoredBeamSearch(SearchState):
    """Beam search in which the direct model only proposes tokens, and the channel and the LM score them.

    Its number of rows changes from step to step, and its results have no order until `rerank` gives them one. An
    example ends when it has a beam of finished texts, and `patience` steps have passed since its best.
    """

    def __init__(self, method: NoisyChannel, source: Source, settings: Decoding, steps: int) -> None:
        super().__init__(settings, method.input_spec.template, steps, method.lm.device)
        self.rescorer, self.proposals = ChannelRescorer(method, source, steps), method.options.proposals
        self.rows, self.max_rows = 1, method.rows_per_example(settings)
        # Only an end token makes the latent channel emit all the rest, so short texts lead until longer ones end.
        self.patience = PATIENCE if isinstance(method.channel, Latent) else 0
        # Both go by an example's number. The second has the score of its best finished text, and that text's step.
        self.finished: dict[int, list[Hypothesis]] = defaultdict(list)
        self.best: dict[int, tuple[float, int]] = defaultdict(lambda: (-torch.inf, 0))

    def choose(self, logprobs: Tensor, scores: Tensor) -> None:
        require_numbers(scores)
        proposed, width, step = scores.topk(min(self.proposals, scores.shape[2])), self.settings.width, self.longest
        totals, tokens = (proposed.values + self.sums[..., None]).flatten(1), proposed.indices.flatten(1)
        parents = (torch.arange(tokens.shape[1], device=self.device) // proposed.indices.shape[2]).expand_as(tokens)
        texts, text_logprobs, ending = self.extend(parents, tokens, logprobs)
        examples, places = real = (totals > -torch.inf).nonzero(as_tuple=True)
        rescored = self.rescorer.extend(examples * self.rows + parents[real], tokens[real], totals[real]).cpu()
        owners, ends, kept = examples.tolist(), ending[real].tolist(), []
        for example, number in enumerate(self.number.tolist()):
            candidates = [index for index, owner in enumerate(owners) if owner == example]
            for rank in rescored[candidates, -1].argsort(descending=True)[:width].tolist():
                if ends[index := candidates[rank]]:
                    at = example, int(places[index])
                    text = self.hypothesis(texts[at], text_logprobs[at], step + 1, float(totals[at]))
                    self.finished[number].append(text)
                    self.best[number] = max(self.best[number], (float(rescored[index, -1]), step))
            goes_on = len(self.finished[number]) < width or step < self.best[number][1] + self.patience
            going = [index for index in candidates if goes_on and not ends[index]]
            # Each of the K beams gives its best candidate, then each its second best, and so on.
            by_rank = rescored[going].argsort(dim=0, descending=True)[:width].flip(1).flatten().tolist()
            kept.append([going[rank] for rank in dict.fromkeys(by_rank)][: self.max_rows])

        # An example with fewer rows than the others is filled up with copies that cannot be chosen.
        self.rows, counts = max(1, *map(len, kept)), places.new_tensor(list(map(len, kept)))
        chosen = places.new_tensor([(rows + (rows[:1] or [0]) * self.rows)[: self.rows] for rows in kept])
        self.done, going_on = counts == 0, places[chosen]
        if any(kept):
            self.rescorer.keep(chosen[~self.done])
        filler = torch.arange(self.rows, device=self.device) >= counts[:, None]
        self.sums = totals.gather(1, going_on).masked_fill(filler, -torch.inf)
        self.parents, self.last = parents.gather(1, going_on), tokens.gather(1, going_on)
        self.tokens, self.logprobs = take_rows(texts, going_on), take_rows(text_logprobs, going_on)

    def hypotheses(self, place: int) -> list[Hypothesis]:
        return self.finished[int(self.number[place])]

    def prefixes(self, place: int) -> list[Sequence[int]]:
        return [*self.tokens[place, :, : self.longest].tolist(), *(text.tokens for text in self.hypotheses(place))]
