"""A process reward model, which runs on the same decoder as the other models."""

from collections.abc import Iterator, Sequence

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
    """Scores steps with a process reward model. An input only grows from step to step, so only new tokens are run."""

    def __init__(self, plan: ModelPlan, kernels: Kernels, blocks: int, delimiter: str) -> None:
        spec = plan.spec
        checkpoint = Checkpoint.of(spec)
        tokenizer = source_of(spec).load_tokenizer()
        self._layout = layout_of(checkpoint, kernels, tokenizer, spec.hidden_size, delimiter)
        self._decoder = decoder_from(checkpoint, plan, kernels, blocks)
        self._max_positions = plan.max_positions
        self._reset_cache(blocks)
        self.warm_up = WarmUp(self._decoder, self._dummy_run, self._resize)

    def score(self, items: Sequence[RewardItem]) -> list[Score]:
        """Score each item's last step. A step beyond the model's context cannot be judged, and scores zero."""
        rewards: dict[str, float] = {}
        for batch in self._batches(items):
            rewards.update(self._run(batch))
        return [Score(rewards.get(item.sequence, 0.0)) for item in items]

    def _batches(self, items: Sequence[RewardItem]) -> Iterator[dict[str, list[int]]]:
        """Yield the items' tokens by sequence name, in batches that fit in the cache. Overlong items are left out."""
        batch: dict[str, list[int]] = {}
        num_batch_blocks = 0
        for item in items:
            tokens = self._layout.tokens(item.problem, item.steps)
            num_blocks = blocks_for(len(tokens))
            if len(tokens) > self._max_positions or num_blocks > self._num_blocks:
                continue

            if num_batch_blocks + num_blocks > self._num_blocks:
                yield batch
                batch = {}
                num_batch_blocks = 0
            batch[item.sequence] = tokens
            num_batch_blocks += num_blocks

        if batch:
            yield batch

    def _run(self, sequences: dict[str, list[int]]) -> dict[str, float]:
        """Run one forward pass, and return the reward at each sequence's last token."""
        rows = self._row_names.rows(list(sequences))
        with self._cache.placed(rows, list(sequences.values())) as inputs:
            last_tokens = inputs.counts.cumsum() - 1
            states = self._decoder.states_at(inputs, last_tokens)
            rewards = self._layout.rewards(states)
        return dict(zip(sequences, rewards, strict=True))

    def _reset_cache(self, num_blocks: int) -> None:
        self._num_blocks = num_blocks
        self._cache = SequenceCache(num_blocks, num_rows=num_blocks)
        self._row_names = RowNames(num_rows=num_blocks)

    def _resize(self, num_blocks: int) -> None:
        self._decoder.resize(num_blocks)
        self._reset_cache(num_blocks)

    def _dummy_run(self, inputs: ForwardBatch) -> list[Array]:
        states = self._decoder.forward(inputs)
        self._layout.rewards(states)
        return [states.cpu().numpy().copy()]
