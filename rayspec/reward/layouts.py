"""The input and the head of each kind of process reward model."""

import math
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from torch import Tensor

from rayspec.errors import ModelError
from rayspec.kernels.interface import Kernels
from rayspec.kernels.weight import Weight
from rayspec.models.weights.checkpoint import Checkpoint

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class RewardLayout(ABC):
    """How one kind of reward model takes its input, and how its head turns a hidden state into a reward."""

    def __init__(self, checkpoint: Checkpoint, kernels: Kernels, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._checkpoint = checkpoint
        self._kernels = kernels
        self._tokenizer = tokenizer

    @abstractmethod
    def tokens(self, problem: str, steps: list[str]) -> list[int]:
        """Build the reward model's input. The last step's reward is read at the input's last token."""

    @abstractmethod
    def logits(self, states: Tensor) -> list[float]:
        """Apply the reward head to final hidden states, and return the log-odds that each step is good."""

    def rewards(self, states: Tensor) -> list[float]:
        return [_sigmoid(logit) for logit in self.logits(states)]

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _weight(self, name: str, outputs: int, inputs: int) -> Weight:
        matrix = self._checkpoint.read(f"{name}.weight", (outputs, inputs))
        bias = self._checkpoint.read(f"{name}.bias", (outputs,))
        return self._kernels.weight(matrix, bias)

    def _linear(self, weight: Weight, states: Tensor) -> Tensor:
        out = states.new_empty(len(states), weight.outputs)
        self._kernels.linear(weight, states, out)
        return out


class Skywork(RewardLayout):
    """Skywork-o1-Open-PRM. Steps are tokenized one by one, and each is followed by the delimiter's last token."""

    def __init__(
        self, checkpoint: Checkpoint, kernels: Kernels, tokenizer: "PreTrainedTokenizerBase", width: int, delimiter: str
    ) -> None:
        super().__init__(checkpoint, kernels, tokenizer)
        self._head = self._weight("v_head.summary", outputs=1, inputs=width)
        self._step_end_token = self._encode(delimiter)[-1]

    def tokens(self, problem: str, steps: list[str]) -> list[int]:
        bos_token = self._tokenizer.bos_token or ""
        token_ids = self._encode(f"{bos_token}{problem}\n")
        for step in steps:
            token_ids += self._encode(step)
            token_ids.append(self._step_end_token)
        return token_ids

    def logits(self, states: Tensor) -> list[float]:
        return self._linear(self._head, states)[:, 0].tolist()


class Qwen(RewardLayout):
    """Qwen2.5-Math-PRM. The steps are an assistant's message, and each is followed by a special token."""

    _STEP_END = "<extra_0>"
    # The model was trained with this system prompt.
    _SYSTEM_PROMPT = "Please reason step by step, and put your final answer within \\boxed{}."

    def __init__(
        self, checkpoint: Checkpoint, kernels: Kernels, tokenizer: "PreTrainedTokenizerBase", width: int
    ) -> None:
        super().__init__(checkpoint, kernels, tokenizer)
        self._hidden_layer = self._weight("score.0", outputs=width, inputs=width)
        self._head = self._weight("score.2", outputs=2, inputs=width)
        if self._STEP_END not in tokenizer.get_vocab() or not tokenizer.chat_template:
            raise ModelError(
                f"The tokenizer of {checkpoint.name} lacks {self._STEP_END} or a chat template. Use the model's own."
            )

    def tokens(self, problem: str, steps: list[str]) -> list[int]:
        answer = "".join(step + self._STEP_END for step in steps)
        messages = [
            {"role": "system", "content": self._SYSTEM_PROMPT},
            {"role": "user", "content": problem},
            {"role": "assistant", "content": answer},
        ]
        chat = str(self._tokenizer.apply_chat_template(messages, tokenize=False))

        # The input must end at the last step's special token, so the template's closing text is dropped.
        text, step_end, _ = chat.rpartition(self._STEP_END)
        return self._encode(text + step_end)

    def logits(self, states: Tensor) -> list[float]:
        hidden = self._linear(self._hidden_layer, states).relu_()
        class_logits = self._linear(self._head, hidden).tolist()
        return [good - bad for bad, good in class_logits]


def _sigmoid(logit: float) -> float:
    """Compute the sigmoid in a form that cannot overflow."""
    return (1 + math.tanh(logit / 2)) / 2


def layout_of(
    checkpoint: Checkpoint, kernels: Kernels, tokenizer: "PreTrainedTokenizerBase", width: int, delimiter: str
) -> RewardLayout:
    """Choose a reward model's layout by its tensors, since Skywork's configs name several architectures."""
    if "v_head.summary.weight" in checkpoint:
        return Skywork(checkpoint, kernels, tokenizer, width, delimiter)
    if "score.2.weight" in checkpoint:
        return Qwen(checkpoint, kernels, tokenizer, width)
    raise ModelError(
        f"{checkpoint.name} has neither a v_head nor a score head. "
        "Use a model laid out as Skywork-o1-Open-PRM or Qwen2.5-Math-PRM, or set reward.model=target."
    )
