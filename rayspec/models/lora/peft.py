"""Reads LoRA adapters as the PEFT library saves them."""

import math
import re
from pathlib import Path

from torch import Tensor

from rayspec.errors import ModelError
from rayspec.models.hub.folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_json
from rayspec.models.hub.locate import locate_adapter
from rayspec.models.hub.preflight import text_name
from rayspec.models.hub.weight_files import open_weight_file
from rayspec.models.lora.saved_embeddings import EMBEDDINGS, digest_entry
from rayspec.models.weights.checkpoint import Checkpoint, is_finite
from rayspec.protocol import MAX_ADAPTER_RANK

_PEFT_PREFIX = "base_model.model."
_FACTOR_NAME = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<side>[AB])(?:\.default)?\.weight")
_MERGE_ADVICE = "Merge it into its base model with PEFT's merge_and_unload, and serve that."

# With any of these options, an adapter computes more than x @ A.T @ B.T.
_UNSUPPORTED_OPTIONS = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
    "modules_to_save",
    "lora_bias",
)
# These values of init_lora_weights change the base model's own weights.
_INITS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga", "nora")


class PeftAdapter:
    """A plain LoRA adapter, in a folder or on the hub."""

    def __init__(self, source: str) -> None:
        """Find the adapter and check its config, without reading its tensors."""
        self._source = source
        folder = locate_adapter(source)
        self._config = read_json(folder / ADAPTER_CONFIG)
        self._require_plain_lora()
        self._weights_path = self._find_weights(folder)

    def factors(self, matrices: dict[str, tuple[int, int]], model: str) -> dict[str, Tensor]:
        """Check the adapter against a model's `Adapters.shapes`, and return the tensors that an engine keeps of it.

        Each adapted matrix has NAME.down [inputs, rank], and NAME.up [rank, outputs] with the scaling applied. An
        embedding that was saved with the adapter is returned as its digest, for a worker to check.
        """
        lora_weights: dict[str, dict[str, Tensor]] = {}  # Each module has its "A" and its "B" here.
        embedding_digests: dict[str, Tensor] = {}

        checkpoint = Checkpoint(self._source, [open_weight_file(self._weights_path)])
        for key, tensor in checkpoint.items():
            name_in_model = text_name(key.removeprefix(_PEFT_PREFIX))
            if name_in_model in EMBEDDINGS:
                embedding_digests.update(digest_entry(name_in_model, tensor))
                continue

            match = _FACTOR_NAME.fullmatch(key)
            if match is None or text_name(match["module"]) not in matrices:
                raise ModelError(
                    f"{self._source} holds {key!r:.200}, which is no LoRA factor of a matrix in the layers of {model}. "
                    "Check its base model. Adapters of the embedding, the output head or experts must be merged first."
                )
            lora_weights.setdefault(match["module"], {})[match["side"]] = tensor.float()

        if not lora_weights:
            raise ModelError(f"{self._source} has no tensors. Under FSDP or ZeRO-3, gather them before saving.")

        factors: dict[str, Tensor] = {}
        for module, weights in lora_weights.items():
            name = text_name(module)
            rank = self._module_setting(module, "r", "rank_pattern")
            self._check_module(module, weights, rank, matrices[name], model)
            factors[f"{name}.down"] = weights["A"].T.contiguous()
            factors[f"{name}.up"] = (self._scaling(module, rank) * weights["B"]).T.contiguous()
        return factors | embedding_digests

    def _require_plain_lora(self) -> None:
        peft_type = self._config.get("peft_type", "LORA")
        if peft_type != "LORA":
            raise ModelError(f"{self._source} is an adapter of type {peft_type!r:.40}, and not LoRA. {_MERGE_ADVICE}")

        for option in _UNSUPPORTED_OPTIONS:
            if self._config.get(option):
                raise ModelError(
                    f"{self._source} was trained with {option}, and rayspec runs only plain LoRA. {_MERGE_ADVICE}"
                )

        init = str(self._config.get("init_lora_weights")).lower()
        if init.startswith(_INITS_THAT_CHANGE_THE_BASE):
            raise ModelError(
                f"{self._source} has init_lora_weights={init:.40}, so it is no plain term on its base model. "
                "Save it with PEFT's path_initial_model_for_weight_conversion, or merge it."
            )

    def _find_weights(self, folder: Path) -> Path:
        for name in ADAPTER_WEIGHTS:
            if (folder / name).is_file():
                return folder / name
        raise ModelError(f"{self._source} has no {ADAPTER_WEIGHTS[0]}. Give the folder that save_pretrained wrote.")

    def _check_module(
        self, module: str, weights: dict[str, Tensor], rank: float, matrix_shape: tuple[int, int], model: str
    ) -> None:
        """Refuse a module's lora_A and lora_B unless they fit the model's matrix, and can be run."""
        output_size, input_size = matrix_shape
        expected_shapes = {"A": [rank, input_size], "B": [output_size, rank]}
        shapes = {side: list(weights[side].shape) for side in sorted(weights)}
        if shapes != expected_shapes:
            raise ModelError(
                f"{module} has the factors {shapes} in {self._source}, and {model} needs {expected_shapes} at the rank "
                f"in {ADAPTER_CONFIG}. Use an adapter that was trained on this model."
            )

        if not 0 < rank <= MAX_ADAPTER_RANK:
            raise ModelError(f"{self._source} has the rank {rank}, and the most is {MAX_ADAPTER_RANK}. {_MERGE_ADVICE}")

        if not all(is_finite(weight) for weight in weights.values()):
            raise ModelError(f"{module} has values that are not finite in {self._source}. Check its training run.")

    def _scaling(self, module: str, rank: float) -> float:
        alpha = self._module_setting(module, "lora_alpha", "alpha_pattern")
        if self._config.get("use_rslora"):
            return alpha / math.sqrt(rank)
        return alpha / rank

    def _module_setting(self, module: str, key: str, patterns_key: str) -> float:
        """Return a module's rank or alpha.

        The value is that of the first pattern under `patterns_key` that matches the end of the module's name. If no
        pattern matches, the value is under `key`.
        """
        value = self._config.get(key)
        try:
            patterns = dict(self._config.get(patterns_key) or {})
            for pattern, pattern_value in patterns.items():
                if re.fullmatch(rf"(.*\.)?({pattern})", module):
                    value = pattern_value
                    break
        except (re.error, TypeError, ValueError) as error:
            raise ModelError(f"Cannot read {patterns_key} in {self._source} ({error}). Repair it.") from error

        if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
            raise ModelError(f"{ADAPTER_CONFIG} of {self._source} gives {module} no number as its {key}. Repair it.")
        return value
