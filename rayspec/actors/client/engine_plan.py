"""What is decided about an engine before its first actor starts, and what its clients are told once it has loaded."""

import uuid
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rayspec.actors.client.engine_handle import EngineHandle
from rayspec.actors.replica.messages import Loaded
from rayspec.actors.router.actor import Router
from rayspec.cluster.calls import Handle
from rayspec.cluster.devices import await_topology
from rayspec.cluster.session import Cluster
from rayspec.cluster.weight_store import WeightStore
from rayspec.config.settings import Config
from rayspec.frontend.prompts import PromptEncoder
from rayspec.models.hub.digests import fingerprint_of
from rayspec.planning.reward import reward_fingerprint_parts
from rayspec.planning.topology import Topology

if TYPE_CHECKING:
    from rayspec.frontend.pairing import Pair


@dataclass(slots=True, frozen=True)
class EnginePlan:
    """An engine's settings, its models, and the devices that they are to run on."""

    config: Config
    pair: "Pair"
    topology: Topology
    device_reason: str
    store: WeightStore

    @property
    def front_end_parts(self) -> tuple[object, ...]:
        """What decides the tokens outside the replicas. The values and their order go into the fingerprint."""
        pair = self.pair
        tokenizer = (pair.vocabulary.tokenizer, pair.tokenizer.chat_template, pair.tokenizer.special_tokens_map)
        parts: list[object] = [tokenizer, pair.vocabulary.end_tokens, pair.sampling_defaults]
        parts += reward_fingerprint_parts(self.config)
        if self.config.target.template_date:
            parts.append(str(self.config.target.template_date))
        return tuple(parts)

    def encoder(self, loaded: Loaded) -> PromptEncoder:
        return PromptEncoder(
            tokenizer=self.pair.tokenizer,
            vocab_size=self.pair.models.vocab_size,
            vocabulary=self.pair.vocabulary,
            max_model_len=loaded.max_model_len,
            guidance=self.config.reward.guidance(),
            date=self.config.target.template_date,
        )

    def engine_handle(self, router: Handle[Router], loaded: Loaded) -> EngineHandle:
        config = self.config
        target = self.topology.target
        most_decode_replicas = config.most_replicas - config.prefill_replicas
        summary = (
            f"model={config.target_model} dtype={target.spec.dtype} device={target.device} "
            f"context={loaded.max_model_len} kv_cache_tokens={loaded.kv_cache_tokens} drafter={config.draft_model} "
            f"activations={target.activations}"
        )
        return EngineHandle(
            actor=router,
            encoder=self.encoder(loaded),
            model=config.target_model,
            sampling_defaults=self.pair.sampling_defaults,
            capacity=config.scheduler.max_running * most_decode_replicas,
            topology=self.topology,
            timeouts=config.timeouts,
            fingerprint=fingerprint_of(loaded.fingerprint_parts, *self.front_end_parts),
            summary=summary,
            store=self.store,
            manifests=loaded.manifests,
        )


def plan_engine(
    config: Config, pair: "Pair", cluster: Cluster, planned: tuple[Topology, str] | None = None
) -> EnginePlan:
    """Plan an engine. `planned` is the result of `await_topology`, if the devices have been chosen already."""
    if planned is None:
        planned = await_topology(config, pair.models, cluster.embedded)
    topology, device_reason = planned
    store = WeightStore(cluster.folder / f"weights-{uuid.uuid4().hex}", config.timeouts.job)
    return EnginePlan(config, pair, topology, device_reason, store)
