"""Beam search."""

from dataclasses import replace

import torch
from torch import Tensor

from graftlm.decoding.search import Hypothesis, Search


class Beams(Search):
    def choose(self, scores: Tensor) -> dict[int, list[tuple[int, Hypothesis]]]:
        width = self.settings.width
        examples, size = len(self.live), scores.shape[1]
        sums = scores.new_tensor([item.score for group in self.live.values() for item in group])
        totals = (scores + sums[:, None]).view(examples, -1)
        best = totals.topk(min(2 * width, totals.shape[1]))  # enough to go on, even if every beam ends here
        logprobs = self.state.logprobs.reshape(examples, -1).gather(1, best.indices)
        candidates = zip(best.indices.tolist(), logprobs.tolist(), best.values.tolist(), strict=True)
        chosen = {}
        for place, ((example, parents), columns) in enumerate(zip(self.live.items(), candidates, strict=True)):
            rows: list[tuple[int, Hypothesis]] = []
            finished = self.results[example]
            for rank, (index, logprob, total) in enumerate(zip(*columns, strict=True)):
                if total == -torch.inf or len(rows) == width:
                    break
                hypothesis = self.extend(example, parents[index // size], index % size, logprob, total)
                if hypothesis.finish_reason is None:
                    rows.append((place * len(parents) + index // size, hypothesis))
                elif rank < width:
                    finished.append(hypothesis)
            finished[:] = sorted(finished, key=self._rank, reverse=True)[:width]
            if rows and (len(finished) < width or self._rank(rows[0][1]) > self._rank(finished[-1])):
                idle = (rows[0][0], replace(rows[0][1], score=-torch.inf))
                chosen[example] = rows + [idle] * (width - len(rows))
            else:
                del finished[self.settings.n :]
        return chosen

    def _rank(self, hypothesis: Hypothesis) -> float:
        return hypothesis.score / len(hypothesis.tokens) ** self.settings.length_penalty
