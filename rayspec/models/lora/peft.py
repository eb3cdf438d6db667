"""Reads LoRA adapters as the PEFT library saves them."""

import math
import re
from typing import Any

from torch import Tensor

from rayspec.errors import ModelError
from rayspec.models.hub.folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_json
from rayspec.models.hub.locate import locate_adapter
from rayspec.models.hub.preflight import text_name
from rayspec.models.lora.saved_embeddings import EMBEDDINGS, digest_entry
from rayspec.models.weights.checkpoint import Checkpoint, is_finite
from rayspec.protocol import MAX_ADAPTER_RANK

_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
_MERGE = "Merge it into its base model with PEFT's merge_and_unload, and serve that."
# With any of these, an adapter computes more than x @ A.T @ B.T.
_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "alora_invocation_tokens", "arrow_config", "kasa_config"),
    *("layer_replication", "target_parameters", "trainable_token_indices", "modules_to_save", "lora_bias"),
)
_CHANGES_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga", "nora")  # values of init_lora_weights


class PeftAdapter:
    def __init__(self, source: str) -> None:
        """Find an adapter, in a folder or on the hub, and check its config."""
        self._source, folder = source, locate_adapter(source)
        self._config = config = read_json(folder / ADAPTER_CONFIG)
        if config.get("peft_type", "LORA") != "LORA":
            raise ModelError(f"{source} is an adapter of type {config['peft_type']!r:.40}, and not LoRA. {_MERGE}")
        if variant := next((key for key in _VARIANTS if config.get(key)), None):
            raise ModelError(f"{source} was trained with {variant}, and rayspec runs only plain LoRA. {_MERGE}")
        if (start := str(config.get("init_lora_weights")).lower()).startswith(_CHANGES_BASE):
            raise ModelError(
                f"{source} has init_lora_weights={start:.40}, so it is no plain term on its base model. Save it with "
                "PEFT's path_initial_model_for_weight_conversion, or merge it."
            )
        files = [folder / name for name in ADAPTER_WEIGHTS if (folder / name).is_file()]
        if not files:
            raise ModelError(f"{source} has no {ADAPTER_WEIGHTS[0]}. Give the folder that save_pretrained wrote.")
        self._file = files[0]

    def factors(self, matrices: dict[str, tuple[int, int]], model: str) -> dict[str, Tensor]:
        """Return each matrix's `down` [inputs, rank] and its scaled `up` [rank, outputs]. See `Adapters.shapes`.

        An embedding that was saved with the adapter is returned as its digest, for a worker to check.
        """
        pairs: dict[str, dict[str, Tensor]] = {}
        digests: dict[str, Tensor] = {}
        for key, tensor in Checkpoint(self._source, [self._file]).items():
            if (stored := text_name(key.removeprefix("base_model.model."))) in EMBEDDINGS:
                digests |= digest_entry(stored, tensor)
                continue
            if not (found := _FACTOR.fullmatch(key)) or text_name(found[1]) not in matrices:
                raise ModelError(
                    f"{self._source} holds {key!r:.200}, which is no LoRA factor of a matrix in the layers of {model}. "
                    "Check its base model. Adapters of the embedding, the output head or experts must be merged first."
                )
            pairs.setdefault(found[1], {})[found[2]] = tensor.float()
        if not pairs:
            raise ModelError(f"{self._source} has no tensors. Under FSDP or ZeRO-3, gather them before saving.")
        factors: dict[str, Tensor] = {}
        for module, pair in pairs.items():
            name, rank = text_name(module), self._setting(module, "r", "rank_pattern")
            outputs, inputs = matrices[name]
            shapes = {side: list(each.shape) for side, each in sorted(pair.items())}
            if shapes != (expected := {"A": [rank, inputs], "B": [outputs, rank]}):
                raise ModelError(
                    f"{module} has the factors {shapes} in {self._source}, and {model} needs {expected} at the rank "
                    f"in {ADAPTER_CONFIG}. Use an adapter that was trained on this model."
                )
            if not 0 < rank <= MAX_ADAPTER_RANK:
                raise ModelError(f"{self._source} has the rank {rank}, and the most is {MAX_ADAPTER_RANK}. {_MERGE}")
            if not all(map(is_finite, pair.values())):
                raise ModelError(f"{module} has values that are not finite in {self._source}. Check its training run.")
            alpha = self._setting(module, "lora_alpha", "alpha_pattern")
            scale = alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)
            factors |= {f"{name}.down": pair["A"].T.contiguous(), f"{name}.up": (scale * pair["B"]).T.contiguous()}
        return factors | digests

    def _setting(self, module: str, key: str, overrides: str) -> Any:
        """A module's rank or alpha: from the first pattern under `overrides` that ends its name, or else from `key`."""
        try:
            patterns = dict(self._config.get(overrides) or {}).items()
            own = (value for pattern, value in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
            value: Any = next(own, self._config.get(key))
            if type(value) in (int, float) and math.isfinite(value):
                return value
        except (re.error, TypeError, ValueError) as error:
            raise ModelError(f"Cannot read {overrides} in {self._source} ({error}). Repair it.") from error
        raise ModelError(f"{ADAPTER_CONFIG} of {self._source} gives {module} no number as its {key}. Repair it.")
