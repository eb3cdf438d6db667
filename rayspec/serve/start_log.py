"""What a server says of itself when it starts."""

import logging
from pathlib import Path

import ray

from rayspec.actors.client.engine_handle import EngineHandle
from rayspec.api.service import Service

logger = logging.getLogger("rayspec")


def log_start(handle: EngineHandle, service: Service) -> None:
    renderer, template, context = service.renderer, handle.encoder.template, ray.get_runtime_context()
    tools = renderer.tool_format.name if renderer.knows_tools else f"{renderer.tool_format.name}(taught)"
    logger.info(
        "Started %s tool_format=%s reasoning=%s fingerprint=%s ray_logs=%s",
        handle.summary,
        tools if template.source else "none",
        renderer.tags.start if renderer.tags else "none",
        service.fingerprint,
        Path(context.get_temp_dir(), context.get_session_name(), "logs").resolve(),
    )
    if renderer.tags and not renderer.always_splits:
        logger.info("This model thinks. Add --reasoning-parser auto to return every chat's reasoning apart.")
    if service.parsers.reasoning and not renderer.tags:
        logger.warning("The chat template shows no reasoning tags, so nothing is split. Name a --reasoning-parser.")
    if template.prints_date and not template.date:
        logger.info(
            "The chat template prints today's date, so answers differ by day. Fix it with target.template_date."
        )
