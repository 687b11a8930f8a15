"""The loop of greedy search and sampling, from where transformers' own loop has left off."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .decoder import Decoder


@functools.cache
def _has_numpy() -> bool:
    try:
        torch.empty(1, device="cpu").numpy()
    except RuntimeError:  # This torch was built for another major version of numpy.
        return False
    return True


def _likeliest(scores: Tensor) -> Tensor:
    if scores.is_cpu and scores.dtype == torch.float32 and _has_numpy():  # It is far quicker.
        return torch.from_numpy(scores.numpy().argmax(1)[:, None]).long()
    return scores.argmax(1, keepdim=True)


def _sampled(scores: Tensor) -> Tensor:
    return torch.multinomial(torch.nn.functional.softmax(scores, dim=-1), num_samples=1)


class Loop:
    """Extends sequences until each has met a stopping criterion."""

    def __init__(self, processors: Any, criteria: Any, config: Any, streamer: Any) -> None:
        """The processors, the criteria and the streamer are stock, so cannot touch the model."""
        self._processors, self._streamer = processors, streamer
        self._choose: Callable[[Tensor], Tensor] = _sampled if config.do_sample else _likeliest
        self._most: int = criteria.max_length
        self._ends: set[int] = set()
        self._limits, self._others = [], []
        for each in criteria:
            if type(each).__name__ == "EosTokenCriteria":
                self._ends.update(each.eos_token_id.flatten().tolist())
            elif type(each).__name__ == "MaxLengthCriteria":
                self._most = min(self._most, each.max_length)
                self._limits.append(each)
            else:
                self._others.append(each)
        has_end = any(hasattr(each, "eos_token_id") for each in criteria)
        self._pad = int(config._pad_token_tensor) if has_end else None
        is_dict = config.return_dict_in_generate
        self.scores: list[Tensor] | None = [] if is_dict and config.output_scores else None
        self.logits: list[Tensor] | None = [] if is_dict and config.output_logits else None

    def _next_tokens(self, sequences: Tensor, logits: Tensor) -> Tensor:
        scores = logits = logits[:, 0].float()
        if self._processors:
            scores = self._processors(sequences, logits)
        if self.scores is not None:
            self.scores.append(scores)
        if self.logits is not None:
            self.logits.append(logits)
        return self._choose(scores)

    def _on_host(self, decoder: Decoder, tokens: Tensor, is_last: bool) -> Tensor:
        """Returns the tokens on the CPU. A GPU gets its next step first, so that it never idles."""
        if tokens.is_cpu or is_last:
            return tokens.cpu()
        copied = torch.cuda.Event()  # type: ignore[no-untyped-call]
        on_host = tokens.to("cpu", non_blocking=True)
        copied.record(torch.cuda.current_stream(tokens.device))
        decoder.run_ahead(tokens)
        copied.synchronize()
        return on_host

    def run(self, decoder: Decoder, sequences: Tensor, is_finished: Tensor) -> Tensor:
        """Returns the whole sequences, of which some may have finished already."""
        finished: list[bool] = is_finished.tolist()
        tokens, padded = sequences[:, -1:], is_finished[:, None] if any(finished) else None
        pieces = [sequences]  # They are joined only for whoever reads them.
        for length in range(sequences.shape[1] + 1, self._most + 1):
            tokens = self._next_tokens(pieces[0], decoder.logits(tokens))
            if padded is not None and self._pad is not None:
                tokens = tokens.masked_fill(padded, self._pad)
            pieces.append(tokens)
            if self._processors or self._others:
                pieces = [torch.cat(pieces, 1)]
            verdicts = [each(pieces[0], None).tolist() for each in self._others]
            if self._ends or self._streamer is not None:
                on_host = self._on_host(decoder, tokens, length == self._most)
                verdicts.append([token in self._ends for (token,) in on_host.tolist()])
                if self._streamer is not None:
                    self._streamer.put(on_host[:, 0])
            if any(map(any, verdicts)):
                before, finished = finished, [*map(any, zip(finished, *verdicts))]
                if all(finished):
                    break
                if finished != before:
                    padded = torch.tensor(finished, device=tokens.device)[:, None]
        sequences = torch.cat(pieces, 1)
        for each in self._limits:  # It warns of a sequence that went past the model's positions.
            each(sequences[:, :-1], None)
        return sequences
