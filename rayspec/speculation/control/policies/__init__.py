"""Draft-length policies. To add a policy, subclass `Policy`, and name the class in `POLICIES` and in the settings."""

from rayspec.speculation.control.policies.goodput import Goodput
from rayspec.speculation.control.policies.heuristic import Heuristic
from rayspec.speculation.control.policies.policy import Policy
from rayspec.speculation.control.policies.svip import Svip

POLICIES: dict[str, type[Policy]] = {
    "auto": Goodput,
    "constant": Policy,
    "heuristic": Heuristic,
    "svip": Svip,
}
