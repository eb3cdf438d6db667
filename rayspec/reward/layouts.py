"""The input and the head of each kind of process reward model."""

import math
from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

from rayspec.errors import ModelError
from rayspec.kernels.interface import Kernels, Weight
from rayspec.models.weights.checkpoint import Checkpoint


class RewardLayout(ABC):
    def __init__(self, checkpoint: Checkpoint, kernels: Kernels, tokenizer: Any) -> None:
        self._checkpoint, self._kernels, self._tokenizer = checkpoint, kernels, tokenizer

    @abstractmethod
    def tokens(self, problem: str, steps: list[str]) -> list[int]:
        """Build the reward model's input. The last step's reward is read at its last token."""

    @abstractmethod
    def logits(self, states: Tensor) -> list[float]:
        """Apply the reward head to final hidden states, and return the log-odds that each step is good."""

    def rewards(self, states: Tensor) -> list[float]:
        return [(1 + math.tanh(logit / 2)) / 2 for logit in self.logits(states)]  # a sigmoid that cannot overflow

    def _weight(self, name: str, outputs: int, inputs: int) -> Weight:
        read = self._checkpoint.read
        return self._kernels.weight(read(f"{name}.weight", (outputs, inputs)), read(f"{name}.bias", (outputs,)))

    def _linear(self, weight: Weight, x: Tensor) -> Tensor:
        self._kernels.linear(weight, x, out := x.new_empty(len(x), weight.outputs))
        return out


class Skywork(RewardLayout):
    """Skywork-o1-Open-PRM. Steps are tokenized one by one, and each is followed by the delimiter's last token."""

    def __init__(self, checkpoint: Checkpoint, kernels: Kernels, tokenizer: Any, width: int, delimiter: str) -> None:
        super().__init__(checkpoint, kernels, tokenizer)
        self._head = self._weight("v_head.summary", 1, width)
        self._mark = self._encode(delimiter)[-1]

    def tokens(self, problem: str, steps: list[str]) -> list[int]:
        start = self._encode(f"{self._tokenizer.bos_token or ''}{problem}\n")
        return start + [token for step in steps for token in (*self._encode(step), self._mark)]

    def logits(self, states: Tensor) -> list[float]:
        return self._linear(self._head, states)[:, 0].tolist()

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)


class Qwen(RewardLayout):
    """Qwen2.5-Math-PRM. The steps are an assistant's message, and each is followed by a special token."""

    _MARK = "<extra_0>"
    _SYSTEM = "Please reason step by step, and put your final answer within \\boxed{}."  # as it was trained

    def __init__(self, checkpoint: Checkpoint, kernels: Kernels, tokenizer: Any, width: int) -> None:
        super().__init__(checkpoint, kernels, tokenizer)
        self._inner, self._head = self._weight("score.0", width, width), self._weight("score.2", 2, width)
        if self._MARK not in tokenizer.get_vocab() or not tokenizer.chat_template:
            raise ModelError(
                f"The tokenizer of {checkpoint.name} lacks {self._MARK} or a chat template. Use the model's own."
            )

    def tokens(self, problem: str, steps: list[str]) -> list[int]:
        contents = {"system": self._SYSTEM, "user": problem, "assistant": "".join(s + self._MARK for s in steps)}
        messages = [{"role": role, "content": content} for role, content in contents.items()]
        text, mark, _ = self._tokenizer.apply_chat_template(messages, tokenize=False).rpartition(self._MARK)
        return self._tokenizer.encode(text + mark, add_special_tokens=False, verbose=False)

    def logits(self, states: Tensor) -> list[float]:
        return [
            good - bad for bad, good in self._linear(self._head, self._linear(self._inner, states).relu_()).tolist()
        ]


def layout_of(checkpoint: Checkpoint, kernels: Kernels, tokenizer: Any, width: int, delimiter: str) -> RewardLayout:
    """Choose a reward model's layout by its tensors, since Skywork's configs name several architectures."""
    if "v_head.summary.weight" in checkpoint:
        return Skywork(checkpoint, kernels, tokenizer, width, delimiter)
    if "score.2.weight" in checkpoint:
        return Qwen(checkpoint, kernels, tokenizer, width)
    raise ModelError(
        f"{checkpoint.name} has neither a v_head nor a score head. "
        "Use a model laid out as Skywork-o1-Open-PRM or Qwen2.5-Math-PRM, or set reward.model=target."
    )
