"""A process reward model, on the one decoder."""

from collections.abc import Sequence

from rayspec.kernels.interface import Kernels
from rayspec.kv_cache.sequence_cache import RowNames, SequenceCache
from rayspec.models.hub.sources import source_of
from rayspec.models.loading.build import decoder_from
from rayspec.models.specs.plan import ModelPlan
from rayspec.models.weights.checkpoint import Checkpoint
from rayspec.protocol import Array, ForwardBatch, RewardItem, Score, blocks_for
from rayspec.reward.layouts import layout_of
from rayspec.workers.warm_up import WarmUp


class ModelReward:
    """Scores steps with a process reward model. Its input only grows from step to step, so only new tokens are run."""

    def __init__(self, plan: ModelPlan, kernels: Kernels, blocks: int, delimiter: str) -> None:
        spec = plan.spec
        checkpoint = Checkpoint.of(spec)
        tokenizer = source_of(spec).load_tokenizer()
        self._layout = layout_of(checkpoint, kernels, tokenizer, spec.hidden_size, delimiter)
        self._decoder = decoder_from(checkpoint, plan, kernels, blocks)
        self._positions = plan.max_positions
        self._start_cache(blocks)
        self.warm_up = WarmUp(self._decoder, self._rehearse, self._resize)

    def score(self, items: Sequence[RewardItem]) -> list[Score]:
        """Score each item's last step. A step beyond the model's context cannot be judged, and scores zero."""
        rewards: dict[str, float] = {}
        waiting: dict[str, list[int]] = {}
        for item in items:
            tokens = self._layout.tokens(item.problem, item.steps)
            if len(tokens) > self._positions or blocks_for(len(tokens)) > self._blocks:
                continue
            blocks = sum(blocks_for(len(each)) for each in (*waiting.values(), tokens))
            if blocks > self._blocks:
                rewards, waiting = rewards | self._run(waiting), {}
            waiting[item.sequence] = tokens
        rewards |= self._run(waiting) if waiting else {}
        return [Score(rewards.get(item.sequence, 0.0)) for item in items]

    def _run(self, sequences: dict[str, list[int]]) -> dict[str, float]:
        with self._cache.placed(self._names.rows(list(sequences)), list(sequences.values())) as inputs:
            rewards = self._layout.rewards(self._decoder.states_at(inputs, inputs.counts.cumsum() - 1))
        return dict(zip(sequences, rewards, strict=True))

    def _start_cache(self, blocks: int) -> None:
        self._cache, self._names, self._blocks = SequenceCache(blocks, blocks), RowNames(blocks), blocks

    def _resize(self, blocks: int) -> None:
        self._decoder.resize(blocks)
        self._start_cache(blocks)

    def _rehearse(self, inputs: ForwardBatch) -> list[Array]:
        self._layout.rewards(hidden := self._decoder.forward(inputs))
        return [hidden.cpu().numpy().copy()]
