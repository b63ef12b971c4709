import pytest
from checkpoints import TINY, random_tensors, write_checkpoint

from spurdog import LLM, ConfigError

PASSAGE = (
    "The spurdog is a small shark that lives in cool seas, hunts in packs, and can live for seventy years."
)
COPY = f"Passage:\n{PASSAGE}\n\nThe same passage, word for word:\nThe spurdog"
OPTIONS = [
    {"temperature": 0},
    {"seed": 1, "temperature": 0.6},
    {"seed": 2, "top_p": 0.7},
    {"seed": 3, "top_k": 3},
]


def replies(llm, prompts):
    calls = [(prompt, options) for prompt in prompts for options in OPTIONS]
    alone = [
        llm.generate(prompt, max_tokens=24, top_logprobs=2, stop="years", **more) for prompt, more in calls
    ]
    together = llm.generate(prompts, max_tokens=24, top_logprobs=2, temperature=0)
    return [(r.text, r.token_ids, r.logprobs, r.top_logprobs, r.finish_reason) for r in alone + together]


def test_speculation_changes_no_bit_greedy_or_sampled(real_model, tiny_model):
    prompts = [COPY, "Once upon a time"]
    with LLM(real_model, speculate="off") as plain, LLM(real_model) as drafting:
        assert replies(drafting, prompts) == replies(plain, prompts)
        assert plain.stats().drafted_tokens == 0
        assert drafting.stats().drafted_tokens > drafting.stats().accepted_drafts > 20
        assert drafting.stats().steps < plain.stats().steps - 20
    with pytest.raises(ConfigError, match="tokenizers differ"):
        LLM(real_model, draft=tiny_model)


@pytest.mark.exhaustive
def test_a_draft_model_changes_no_bit(tmp_path):
    """The draft is the model's own first layer. The others are many, but do little."""
    config = TINY | {"num_hidden_layers": 24}
    tensors = random_tensors(config)
    for name, values in tensors.items():
        if name == "lm_head.weight":
            values *= 8
        elif ("o_proj" in name or "down_proj" in name) and ".0." not in name:
            values /= 64
    large = write_checkpoint(tmp_path / "large", config, tensors=tensors)
    small = write_checkpoint(tmp_path / "small", TINY | {"num_hidden_layers": 1}, tensors=tensors)
    prompts = ["abcdefghijklmnopqrstuvwxyz", "0"]
    with LLM(large, speculate="off") as plain, LLM(large) as looking, LLM(large, draft=small) as drafting:
        assert replies(drafting, prompts) == replies(plain, prompts) == replies(looking, prompts)
        assert drafting.stats().accepted_drafts > looking.stats().accepted_drafts + 50


@pytest.mark.parametrize("options", [{"speculate": "maybe"}, {"speculate": "off", "draft": "other"}])
def test_settings_that_cant_be_honoured_are_refused(tiny_model, options):
    with pytest.raises(ConfigError, match="specul"):
        LLM(tiny_model, **options)
