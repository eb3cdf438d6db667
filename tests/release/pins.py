"""The models and settings whose answers are recorded."""

import dataclasses

from rayspec import Engine
from rayspec.frontend.outputs import join
from tests.release.answers import ALL_REQUESTS, MODEL_REQUESTS, answers_of, prompts_and_params
from tests.release.checkpoints import NEWER_FAMILIES, SCALED_FORMATS, adapter_for, checkpoint
from tests.release.recording import RECORDED
from tests.support.adapters import factors_file
from tests.support.rig import Rig

_FIRST_MODELS = ["smollm2", "llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "awq", "gptq"]


@dataclasses.dataclass(frozen=True)
class Pin:
    model: str
    activations: str  # It has no default here, so that no pin depends on the engine's default.
    ranks: int = 1
    adapter: bool = False
    max_model_len: int | None = None
    all_requests: bool = False
    quantize: str = "none"
    kv_cache_dtype: str = "auto"

    @property
    def name(self):
        parts = [self.model, f"tp{self.ranks}"]
        if self.activations != "float32":
            parts.append(self.activations)
        if self.quantize != "none":
            parts.append(f"rounded_to_{self.quantize}")
        if self.kv_cache_dtype != "auto":
            parts.append(f"{self.kv_cache_dtype}_cache")
        if self.adapter:
            parts.append("lora")
        if self.max_model_len:
            parts.append(f"context{self.max_model_len}")
        return "-".join(parts)

    @property
    def path(self):
        return RECORDED / "answers" / f"{self.name}.jsonl"

    @property
    def requests(self):
        return ALL_REQUESTS if self.all_requests else MODEL_REQUESTS


# These run through an engine, so their fingerprints are recorded too.
ENGINE_PINS = [
    *(Pin(model, "float32", ranks, all_requests=True) for model in _FIRST_MODELS for ranks in (1, 2)),
    Pin("smollm2", "bfloat16"),
    Pin("llama", "bfloat16", ranks=2),
    Pin("llama", "float32", adapter=True),
    Pin("qwen3_5", "bfloat16", ranks=2, adapter=True),
    Pin("phi4_mini", "float32", ranks=2, max_model_len=512),  # This context takes LongRoPE's long frequencies.
    *(Pin(model, "float32", ranks=2) for model in ("granite3", "gemma3", "gemma4_edge", "gemma4_moe", "qwen3_5_moe")),
    *(Pin(model, "float32", ranks=2) for model in ("fp8_block", "int4_reordered", "mxfp4")),
    Pin("qwen3_5.gguf", "int8", ranks=2),
    Pin("llama", "int8", quantize="int4"),
    Pin("llama", "float32", ranks=2, kv_cache_dtype="int8"),
]
RIG_PINS = [
    *(Pin(model, "float32") for model in (*NEWER_FAMILIES, "gptq_v2", *SCALED_FORMATS, "mxfp4")),
    *(Pin(model, "bfloat16") for model in ("llama", "qwen3", "qwen3_moe", *NEWER_FAMILIES)),
    Pin("llama", "bfloat16", adapter=True),
    *(Pin(model, "int8") for model in ("awq", "int4_packed", "int8_channel", "mxfp4", "llama3.gguf", "gemma3.gguf")),
    Pin("llama3.gguf", "float32"),
    Pin("qwen3_moe", "int8", quantize="int8"),
    Pin("gemma4_edge", "float32", kv_cache_dtype="int8"),
]


def run_engine(pin, folder, draft):
    """Return a pin's answers from an engine, and the fingerprint that they carry."""
    target = {
        "model": checkpoint(pin.model, folder / "model"),
        "device": "cpu",
        "activations": pin.activations,
        "quantize": pin.quantize,
        "kv_cache_dtype": pin.kv_cache_dtype,
        "tensor_parallel": pin.ranks,
        "max_model_len": pin.max_model_len,
    }
    prompts, params = prompts_and_params(pin.requests, lora="pinned" if pin.adapter else None)
    with Engine(target, draft, progress=False) as engine:
        if pin.adapter:
            engine.add_lora("pinned", adapter_for(target["model"], folder / "adapter"))
        outputs = engine.generate(prompts, params)
    (fingerprint,) = {output.fingerprint for output in outputs}
    return answers_of(pin.requests, outputs), fingerprint


def run_rig(pin, folder, drafts_for_itself):
    """Return a pin's answers from the scheduler and a worker in this process."""
    model = checkpoint(pin.model, folder / "model")
    rig = Rig(
        model,
        model if drafts_for_itself else None,
        activations=pin.activations,
        quantize=pin.quantize,
        kv_cache_dtype=pin.kv_cache_dtype,
        prompt_chunk=100,
    )
    prompts, params = prompts_and_params(pin.requests)
    if not pin.adapter:
        return answers_of(pin.requests, rig.generate(prompts, params))

    adapters = rig.target.model.adapters
    adapters.load_only({1: factors_file(adapter_for(model, folder / "adapter"), adapters.shapes)})
    requests = []
    for prompt, own_params in zip(prompts, params, strict=True):
        request = rig.encoder.make_request(rig.encoder.encode(prompt), own_params, prompt)
        requests.append(dataclasses.replace(request, adapter=1, adapter_digest="pinned"))
    return answers_of(pin.requests, [join(pieces) for pieces in rig.run(requests)])
