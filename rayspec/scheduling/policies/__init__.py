"""Draft-length policies. To add one, subclass `Policy` and name it in `POLICIES` and in the settings."""

from rayspec.scheduling.policies.goodput import Goodput
from rayspec.scheduling.policies.heuristic import Heuristic
from rayspec.scheduling.policies.policy import Policy
from rayspec.scheduling.policies.svip import Svip

POLICIES: dict[str, type[Policy]] = {"auto": Goodput, "constant": Policy, "heuristic": Heuristic, "svip": Svip}
