"""Trains SmolLM2-135M with TRL's GRPO to answer in about 20 characters, with spurdog's rollouts.

It needs PyTorch and TRL, which spurdog doesn't: pip install trl
"""

import statistics
import tempfile

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

import spurdog

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 16
THINGS = ["fish", "river", "colour", "city", "planet", "fruit", "bird", "tree", "country", "sport"]
QUESTIONS = ["Name a {}.", "What is your favourite {}?", "Which {} is the best known?", "Suggest a {}."]


def reward(completions, **_):
    return [-abs(len(reply["content"]) - 20) / 100 for [reply] in completions]


def rollouts(llm):
    def generate(prompts, trainer):
        """TRL repeats each prompt once for every completion that it wants. Each draws its own seed."""
        llm.update_weights(trainer.model.named_parameters())
        config = trainer.args
        results = llm.chat(prompts, max_tokens=config.max_completion_length, temperature=config.temperature)
        return {
            "prompt_ids": [result.prompt_token_ids for result in results],
            "completion_ids": [result.token_ids for result in results],
            "logprobs": [result.logprobs for result in results],
        }

    return generate


def main():
    prompts = [[{"role": "user", "content": each.format(thing)}] for each in QUESTIONS for thing in THINGS]
    settings = {"weights": "bf16", "include_eos": True, "logprobs_mode": "processed_logprobs"}
    with spurdog.LLM(MODEL, **settings) as llm, tempfile.TemporaryDirectory() as scratch:
        config = GRPOConfig(
            scratch,
            max_steps=STEPS,
            per_device_train_batch_size=16,
            num_generations=8,
            max_completion_length=24,
            learning_rate=5e-5,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        )
        dataset = Dataset.from_dict({"prompt": prompts})
        trainer = GRPOTrainer(MODEL, reward, config, dataset, rollout_func=rollouts(llm))
        trainer.train()
    rewards = [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]
    first, last = statistics.mean(rewards[:4]), statistics.mean(rewards[-4:])
    print(f"The mean reward was {first:.2f} in the first 4 steps, and {last:.2f} in the last 4.")
    return first, last


if __name__ == "__main__":
    main()
