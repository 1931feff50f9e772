"""Noisy channel (Yee et al. 2019; Yu et al. 2017): a direct model proposes, and a channel and the LM rescore."""

from collections.abc import Iterable, Sequence
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from graftlm.config.decoding import Decoding
from graftlm.decoding.interface import DecoderState, Prediction, Source, Targets
from graftlm.decoding.rescored import RescoredBeamSearch
from graftlm.decoding.scoring import token_logprobs
from graftlm.decoding.search import Hypothesis, SearchState
from graftlm.lm.causal import LanguageModel
from graftlm.methods.base import InputSpec, Method, MethodSpec, Train, TuneWeights, methods
from graftlm.methods.baselines.channels import Channel, Classifier, Latent, Seq2Seq
from graftlm.methods.modules.lm_decoder import HeadState, prior_states, start_prior
from graftlm.methods.modules.scratch import Scratch, ScratchOptions

# The weights before tuning are fairseq's for German to English.
WEIGHTS = {"channel_weight": 0.3, "lm_weight": 0.5, "length_weight": 0.21}
PATIENCE = 6  # How many steps the latent search goes on after its best finished text.


@methods.register("noisy-channel")
class NoisyChannel(Method):
    class Options(ScratchOptions):
        search: Literal["rerank", "online", "latent"] = "rerank"
        """Judge whole texts; or each token; or each token, with a channel that aligns the source to the text."""
        candidates: int = Field(default=50, ge=1, le=1024)
        """Texts that are reranked, and the most that the latent search holds."""
        proposals: int = Field(default=10, ge=1)
        """Tokens that each text proposes in the online and latent searches."""
        channel_weight: float | None = Field(default=None, ge=0)
        """By default this weight and the next two are tuned on the validation data."""
        lm_weight: float | None = Field(default=None, ge=0)
        length_weight: float | None = Field(default=None, ge=0)
        tuning_metric: Literal["bleu", "rouge1", "rouge2", "rougeL", "rougeLsum"] = "bleu"
        """What the weights are tuned for."""
        tuning_rows: int = Field(default=200, ge=1)
        """On how many validation examples."""
        channel_vocabulary: int = Field(default=8000, ge=1)
        """The channel tells this many of the commonest source tokens apart."""

    weights: Tensor

    @classmethod
    def method_spec(cls, options: Options) -> MethodSpec:
        neutral = (0.0, 0.0, float(options.search == "rerank"))
        tuning = TuneWeights("direct", tuple(WEIGHTS), neutral, options.tuning_metric, options.tuning_rows)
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
            self.channel = Classifier(lm.vocabulary_size, input_spec.labels, options)
        elif options.search == "latent":
            self.channel = Latent(lm.vocabulary_size, options.channel_vocabulary, options.width)
        else:
            self.channel = Seq2Seq(lm.vocabulary_size, options.channel_vocabulary, options)
        weights = WEIGHTS | options.model_dump(include=set(WEIGHTS), exclude_none=True)
        self.register_buffer("weights", torch.tensor(list(weights.values())))

    def calibrate(self, sources: Iterable[Sequence[int]]) -> None:
        self.channel.calibrate(sources)

    def predict(self, source: Source, targets: Targets) -> Prediction:
        return self.direct.predict(source, targets)

    def start(self, source: Source, steps: int) -> DecoderState:
        return self.direct.start(source, steps)

    def attention(self, source: Source, targets: Targets) -> Tensor | None:
        return self.direct.predict(source, targets, "all").attentions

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
        if self.options.search == "rerank" or settings.temperature:
            search = super().search(source, self.proposing(settings), steps)
        else:
            search = RescoredBeamSearch(settings, self.input_spec.template, steps, self.lm.device)
            # Only an end token makes the latent channel emit all the rest, so short texts lead until longer ones end.
            patience = PATIENCE * isinstance(self.channel, Latent)
            rescorer = ChannelRescorer(self, source, steps)
            search.set_rescorer(rescorer, self.options.proposals, self.rows_per_example(settings), patience)

        def rerank(example: int, texts: list[Hypothesis]) -> list[Hypothesis]:
            scores = self.combine(self.features(source, [example] * len(texts), texts).unbind(1), self.weights)
            return [texts[index] for index in scores.argsort(descending=True, stable=True)[: settings.n].tolist()]

        search.rerank = rerank
        return search


class ChannelRescorer:
    def __init__(self, method: NoisyChannel, source: Source, steps: int) -> None:
        self.method = method
        self.prefixes = method.channel.prefix_scorer(source, method.input_spec.template.end_token)
        decoder, room = start_prior(method.lm, source, steps)
        self.prior, self.length = HeadState(method.lm.logits, [decoder], room), 1
        self.sizes = method.weights.new_tensor(method.channel.sizes(source))
        self.sums = torch.zeros_like(self.sizes)

    def extend(self, rows: Tensor, tokens: Tensor, sums: Tensor) -> Tensor:
        prior = self.sums[rows] + self.prior.logprobs[rows, tokens]
        self.candidates = rows, tokens, prior
        channel, length = self.prefixes.extend(rows, tokens), sums.new_tensor(self.length)
        features = sums[:, None], channel, prior[:, None], length, self.sizes[rows, None]
        return self.method.combine(features, self.method.weights, finished=False)

    def keep(self, candidates: Tensor) -> None:
        rows, tokens, sums = (part[candidates] for part in self.candidates)
        self.sizes, self.sums, self.length = self.sizes[rows.flatten()], sums.flatten(), self.length + 1
        self.prefixes.keep(candidates)
        self.prior.select(rows)
        self.prior.step(tokens.flatten())
