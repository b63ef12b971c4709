"""A plain beam search, with no pages, batch or scheduler."""

import numpy as np


def search(logits_after, prompt, width, max_tokens, eos=(), vocab_size=None):
    """Each beam's tokens without EOS, best first."""
    live, ended = [(0.0, [])], []
    while live:
        grown = []
        for total, tokens in live:
            logits = logits_after([*prompt, *tokens]).astype(np.float64)
            logprobs = (logits - np.logaddexp.reduce(logits))[:vocab_size]
            grown += [(total + logprob, [*tokens, token]) for token, logprob in enumerate(logprobs)]
        kept = sorted(grown, key=lambda beam: -beam[0])[: width - len(ended)]
        ended += [beam for beam in kept if beam[1][-1] in eos or len(beam[1]) == max_tokens]
        live = [beam for beam in kept if beam not in ended]
    ended.sort(key=lambda beam: -beam[0] / len(beam[1]))
    return [[token for token in tokens if token not in eos] for _, tokens in ended]
