"""The part of KubeRay's ray.io/v1 API that the files in clusters/ use. Any other field is refused, to catch a typo."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt
from pydantic.alias_generators import to_camel

Name = Annotated[str, Field(pattern=r"^[a-z]([-a-z0-9]*[a-z0-9])?$")]
Quantity = Annotated[str, Field(pattern=r"^\d+(m|Mi|Gi)?$")]


class Object(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, alias_generator=to_camel)


class Named(Object):
    name: Name


class EnvFrom(Object):
    secret_ref: Named


class Port(Named):
    container_port: int


class Resources(Object):
    limits: dict[Literal["cpu", "memory", "ephemeral-storage", "nvidia.com/gpu"], Quantity]


class Container(Named):
    image: str
    env_from: list[EnvFrom] = []
    ports: list[Port] = []
    resources: Resources


class Toleration(Object):
    key: str
    operator: Literal["Exists", "Equal"]
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"]


class Pod(Object):
    containers: Annotated[list[Container], Field(min_length=1)]
    tolerations: list[Toleration] = []


class Template(Object):
    spec: Pod


class Group(Object):
    ray_start_params: dict[str, str]
    template: Template

    @property
    def container(self):
        """Ray runs in the first."""
        return self.template.spec.containers[0]


class WorkerGroup(Group):
    group_name: Name
    replicas: NonNegativeInt
    min_replicas: NonNegativeInt
    max_replicas: NonNegativeInt


class AuthOptions(Object):
    mode: Literal["token", "disabled"]


class AutoscalerOptions(Object):
    idle_timeout_seconds: NonNegativeInt


class Cluster(Object):
    ray_version: str
    auth_options: AuthOptions
    enable_in_tree_autoscaling: bool = False
    autoscaler_options: AutoscalerOptions | None = None
    head_group_spec: Group
    worker_group_specs: list[WorkerGroup]


class ServiceSpec(Object):
    serve_config_v2: str
    cluster: Cluster = Field(alias="rayClusterConfig")


class JobSpec(Object):
    entrypoint: str
    backoff_limit: NonNegativeInt = 0
    shutdown_after_job_finishes: bool = False
    cluster: Cluster = Field(alias="rayClusterSpec")


class Resource(Object):
    api_version: Literal["ray.io/v1"]
    metadata: Named


class RayService(Resource):
    kind: Literal["RayService"]
    spec: ServiceSpec


class RayJob(Resource):
    kind: Literal["RayJob"]
    spec: JobSpec
