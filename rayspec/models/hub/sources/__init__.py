"""The formats from which a model can be read. To add one, write a `ModelSource` and name it in `SOURCES`."""

from rayspec.models.hub.sources.gguf import GgufSource
from rayspec.models.hub.sources.hugging_face import HuggingFaceSource
from rayspec.models.hub.sources.source import ModelSource
from rayspec.models.specs.model_spec import ModelSpec

# The first source that recognises a model's name reads the model. HuggingFaceSource recognises any, so it stays last.
SOURCES: dict[str, type[ModelSource]] = {
    GgufSource.format: GgufSource,
    HuggingFaceSource.format: HuggingFaceSource,
}


def locate_source(model: str, revision: str | None = None) -> ModelSource:
    """Find the model that a user names, in whichever format it is."""
    source_class = next(candidate for candidate in SOURCES.values() if candidate.recognises(model))
    return source_class.locate(model, revision)


def source_of(spec: ModelSpec) -> ModelSource:
    """Return the source from which a spec was read, on any node."""
    return SOURCES[spec.source_format].reopen(spec.source, spec.revision)
