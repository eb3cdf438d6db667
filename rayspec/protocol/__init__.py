"""The plain data that crosses process boundaries."""

from rayspec.protocol.arrays import NO_SLOTS, Array, RowTable, Spans, first_true, flat_index
from rayspec.protocol.codec import decode, decode_outputs, encode, encode_outputs
from rayspec.protocol.costs import PassCost, Shape, context_read
from rayspec.protocol.draft_window import MIN_DRAFT_WINDOW, NUM_SINK_TOKENS, num_skipped_tokens
from rayspec.protocol.drafts import (
    CONFIDENCE_BINS,
    FIRST_LOOKUP,
    MAX_DRAFT_LENGTH,
    MAX_TREE_SIZE,
    MODEL,
    SIBLING,
    DraftBudget,
    Drafts,
    ProposerSpec,
    confidence_bins,
)
from rayspec.protocol.forward import ForwardBatch, RankPass, SampleRows, Segment, Snapshots
from rayspec.protocol.logits_processors import LogitsProcessorSpec, PackedLogitsProcessors, Thinking
from rayspec.protocol.outputs import EngineOutput, Logprob, Stats, WeightVersion
from rayspec.protocol.persistent_batch import PersistentBatch
from rayspec.protocol.requests import EngineRequest, TokenSequence, attempt_id, request_id_of
from rayspec.protocol.reward import Guidance, RewardItem, Score, StepToJudge
from rayspec.protocol.sampling import Sampling, Vocabulary
from rayspec.protocol.sizes import (
    BLOCK_SIZE,
    CONVOLUTION_WIDTH,
    MAX_ADAPTER_RANK,
    MAX_ADAPTERS,
    MAX_UNSETTLED,
    RECENT_ROWS,
    blocks_for,
    first_block_in,
    padded_value_width,
    shared_length,
)
from rayspec.protocol.steps import (
    AcceptanceStats,
    DraftOutput,
    DraftReport,
    DraftStep,
    HiddenStates,
    NewRequest,
    RowError,
    Step,
    StepOutput,
    TableUpdate,
    Timing,
)
from rayspec.protocol.trees import child_tree_masks, path_tokens, reached_rows, tree_masks_of
