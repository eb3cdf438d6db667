"""The plain data that crosses process boundaries."""

from rayspec.protocol.arrays import NO_SLOTS, Array, RowTable, Spans, first_true, flat_index
from rayspec.protocol.codec import decode, decode_outputs, encode, encode_outputs
from rayspec.protocol.costs import PassCost, Shape, context_read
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
from rayspec.protocol.forward import ForwardBatch, SampleRows, Segment, Snapshots
from rayspec.protocol.persistent_batch import PersistentBatch
from rayspec.protocol.requests import (
    EngineOutput,
    EngineRequest,
    Guidance,
    Logprob,
    Sampling,
    Stamp,
    Stats,
    TokenSequence,
    Vocabulary,
    attempt_id,
    request_id_of,
)
from rayspec.protocol.rules import PackedRules, Thinking, TokenRules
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
    DraftOutput,
    DraftReport,
    DraftStep,
    HiddenStates,
    NewRow,
    RewardItem,
    RowError,
    Score,
    Step,
    StepOutput,
    StepToJudge,
    TableUpdate,
    Tally,
    Timing,
)
from rayspec.protocol.trees import child_skips, path_tokens, reached_rows, skips_of
