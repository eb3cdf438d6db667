"""What a server logs about itself when it starts."""

import logging

from rayspec.actors.client.engine_handle import EngineHandle
from rayspec.api.service import Service
from rayspec.cluster.embedded import ray_log_folder

logger = logging.getLogger("rayspec")


def log_start(handle: EngineHandle, service: Service) -> None:
    """Log one line that describes the server, and then any advice on its flags and settings."""
    renderer = service.renderer
    template = handle.encoder.template

    if not template.source:
        tool_format = "none"
    elif renderer.knows_tools:
        tool_format = renderer.tool_format.name
    else:
        tool_format = f"{renderer.tool_format.name}(taught)"

    reasoning_tag = "none"
    if renderer.tags:
        reasoning_tag = renderer.tags.start

    logger.info(
        "Started %s tool_format=%s reasoning=%s fingerprint=%s ray_logs=%s",
        handle.summary,
        tool_format,
        reasoning_tag,
        service.fingerprint,
        ray_log_folder(),
    )

    if renderer.tags and not renderer.always_splits:
        logger.info("This model thinks. Add --reasoning-parser auto to return every chat's reasoning apart.")
    if service.parsers.reasoning and not renderer.tags:
        logger.warning("The chat template shows no reasoning tags, so nothing is split. Name a --reasoning-parser.")
    if template.prints_date and not template.date:
        logger.info(
            "The chat template prints today's date, so answers differ by day. Fix it with target.template_date."
        )
