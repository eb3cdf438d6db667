"""The ways of drafting. To add one, write a `Proposer` in a file of its own and name it in `PROPOSERS`."""

import pkgutil
from typing import Any

from rayspec.protocol import ProposerSpec

# The setting `draft.model` takes `mtp`, or a name in `LOOKUPS`. Other drafters are recognised by their checkpoints.
PROPOSERS = {
    "ngram": ProposerSpec("ngram:NgramProposer"),
    "suffix": ProposerSpec("suffix:SuffixProposer", learns=True),
    "prediction": ProposerSpec("prediction:PredictionProposer", on_request=True),
    "draft_model": ProposerSpec("draft_model:DraftModelProposer", has_model=True, standalone=True),
    "cross_tokenizer": ProposerSpec("cross_tokenizer:CrossTokenizerProposer", has_model=True),
    "eagle3": ProposerSpec("eagle3:Eagle3Proposer", has_model=True, reads_target=True),
    "mtp": ProposerSpec("mtp:MtpProposer", has_model=True, reads_target=True),
    "dflash": ProposerSpec("dflash:DFlashProposer", has_model=True, reads_target=True),
    "dspark": ProposerSpec("dspark:DSparkProposer", has_model=True, reads_target=True),
}

# These proposers need no model, and serve every request.
LOOKUPS = tuple(name for name, spec in PROPOSERS.items() if not (spec.has_model or spec.on_request))


def proposer_class(spec: ProposerSpec) -> Any:
    """Import a proposer's class. Some proposers need torch, so only a process that runs a proposer imports it."""
    return pkgutil.resolve_name(f"{__name__}.{spec.path}")
