"""All that the scheduler knows of an acceptance rule that drives some requests itself.

Reward-guided decoding is such a rule. Exact speculation uses nothing here. The rule's own interface is
`AcceptanceRule`.
"""

from dataclasses import dataclass
from typing import Protocol

from rayspec.protocol import EngineOutput


class RuleState(Protocol):
    """What a rule keeps for a request that it drives.

    The tokens of such a request are reported only when the rule calls `Outputs.flush`, or when the request ends.
    """

    def annotate_output(self, output: EngineOutput) -> None:
        """Add to one of the request's outputs, before that output is reported."""


@dataclass(slots=True, frozen=True)
class RuleConstraints:
    """How a rule restricts the target's work on a request. See `Scheduler.constrain`."""

    # A deferred request keeps its blocks, but the target does not decode it.
    is_deferred: bool = False
    # The target still prefills all but the last token of the deferred request.
    prefills_while_deferred: bool = False
    # The rule will add this many tokens to the request's next step. The request's blocks must hold those tokens, and
    # the request gets no drafts meanwhile.
    num_rule_tokens: int = 0


UNCONSTRAINED = RuleConstraints()
