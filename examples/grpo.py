"""GRPO (arXiv 2402.03300) teaches a model to answer in eight words. Usage: python grpo.py [MODEL [STEPS]]

transformers trains, and rayspec makes the rollouts. Each step prints a digest of them, which is the same in every run.
"""

import hashlib
import sys

import torch
from transformers import AutoModelForCausalLM

from rayspec import Engine, Output, SamplingParams

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = int(sys.argv[2]) if len(sys.argv) > 2 else 12
TOPICS = (
    "rain",
    "a violin",
    "bread",
    "the moon",
    "a bicycle",
    "sleep",
    "a river",
    "chess",
    "salt",
    "a library",
    "an owl",
)
PROMPTS_A_STEP = 4
SAMPLES = 8
WORDS = 8


def reward(rollout: Output) -> float:
    """1 for a finished answer of eight words, and less the further it is from that."""
    return (1 if rollout.finish_reason == "stop" else 0.5) / (1 + abs(len(rollout.text.split()) - WORDS) / 4)


def loss_of(policy, group: list[Output], advantages: torch.Tensor) -> torch.Tensor:
    """The policy gradient of one prompt's samples."""

    def padded(rows):
        return torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, rows)], batch_first=True)

    answers = padded(each.token_ids for each in group)
    mask = padded([1.0] * len(each.token_ids) for each in group)
    sampled = padded([token.logprob for token in each.logprobs] for each in group)
    tokens = torch.cat([torch.tensor([group[0].prompt_token_ids] * len(group)), answers[:, :-1]], dim=1)
    logits = policy(tokens, logits_to_keep=answers.shape[1]).logits
    logprobs = logits.log_softmax(2).gather(2, answers[..., None])[..., 0]
    # The engine holds the weights in 16 bits. This corrects for the small difference that makes.
    importance = (logprobs.detach() - sampled).exp().clamp(max=2)
    return -(importance * logprobs * advantages[:, None] * mask).sum() / mask.sum()


policy = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
optimizer = torch.optim.AdamW(policy.parameters(), lr=4e-5, weight_decay=0)
with Engine(MODEL, "suffix") as engine:
    for step in range(STEPS):
        topics = [TOPICS[(PROMPTS_A_STEP * step + index) % len(TOPICS)] for index in range(PROMPTS_A_STEP)]
        chats = [
            [
                {"role": "system", "content": "Answer in one short sentence."},
                {"role": "user", "content": f"Describe {topic}."},
            ]
            for topic in topics
        ]
        params = SamplingParams(n=SAMPLES, seed=SAMPLES * step, max_tokens=32, logprobs=0, logprobs_mode="processed")
        rollouts = engine.chat(chats, params)  # sample i of each prompt has the seed plus i

        rewards = torch.tensor([*map(reward, rollouts)]).view(-1, SAMPLES)
        for index, own in enumerate(rewards):
            advantages = (own - own.mean()) / (own.std() + 1e-4)
            loss_of(policy, rollouts[SAMPLES * index :][:SAMPLES], advantages).backward()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        engine.update_weights(policy.named_parameters())

        digest = hashlib.sha256(str([each.token_ids for each in rollouts]).encode()).hexdigest()[:12]
        version = rollouts[0].weights_version
        example = rollouts[0].text
        print(f"version {version}: reward {rewards.mean():.3f}, rollouts {digest}, {example!r:.70}", flush=True)
