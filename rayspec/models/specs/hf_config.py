"""The type of the config objects that transformers makes."""

from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

    HfConfig: TypeAlias = PreTrainedConfig
else:
    # A worker loads a native family without importing transformers, which takes seconds.
    HfConfig = Any
