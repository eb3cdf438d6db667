"""The fixed sizes and switches of one replica's scheduler."""

from dataclasses import dataclass

from rayspec.protocol import ProposerSpec

_MAX_LOOKED_AT = 256  # requests beyond `max_running` that are prefilled for the sake of a length prediction


@dataclass(slots=True, frozen=True)
class Limits:
    blocks: int  # in each model's KV cache
    max_positions: int  # the target's context
    draft_positions: int = 0  # the draft model's context; zero if there is none
    max_running: int = 64
    prompt_chunk: int = 256  # prompt tokens in one step
    prefix_cache: bool = True
    proposer: ProposerSpec | None = None  # the one that runs the draft model
    predictor: str | None = None  # whose state a length head reads: the target's or the draft's
    ageing: float = 2.0  # a request's predicted length is lowered by this for each second that it waits
    tries_trees: bool = False  # under `speculation.tree: auto`; a GPU would stall for the host after each draft pass

    @property
    def num_slots(self) -> int:
        """The most requests that can hold blocks at one time. Each has at least one block of its own."""
        return min(self.blocks, self.max_running + _MAX_LOOKED_AT * bool(self.predictor))
