"""ScopeGuard's server as a Ray Serve deployment. Every replica must see the same store."""

import json
import math
import os
from dataclasses import replace
from typing import Any

import ray
from ray import serve

from scopeguard.server import Settings, create_app

__all__ = ["Settings", "application", "run_server"]


def application(settings: Settings, replicas: int = 2, **actor_options: Any) -> Any:
    """Return an application for `serve.run` with `replicas` servers, each configured by `settings`.

    `actor_options` are Ray's, such as `num_gpus=1`.
    """

    def create_replica_app() -> Any:
        replica_id = serve.get_replica_context().replica_id.unique_id
        replica_settings = replace(settings, replica="-".join(filter(None, [settings.replica, replica_id])))
        format_log_record = json.dumps if settings.log else _format_record_for_driver
        # Ray's proxy appends X-Request-ID to each response.
        return create_app(replica_settings, format_log_record=format_log_record, sets_request_id_header=False)

    class ScopeGuard:
        """Each replica builds its own app, and so loads its own model."""

    ingress = serve.ingress(create_replica_app)(ScopeGuard)
    return serve.deployment(
        ingress,
        num_replicas=replicas,
        # More than a replica will queue, so that a full queue returns 429 and a refusal does not wait in the proxy.
        max_ongoing_requests=2 * (settings.max_queue + settings.max_batch),
        ray_actor_options=actor_options,
        logging_config={"enable_access_log": False},
    ).bind()


def run_server(settings: Settings, *, replicas: int, host: str, port: int) -> None:
    """Serve `replicas` servers with `settings` on `host` and `port`, until SIGTERM or SIGINT.

    They run on the cluster at `RAY_ADDRESS`, else on a local one.
    """
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray.init(include_dashboard=False)
    try:
        resources = ray.cluster_resources()
        cpu_share = _compute_replica_share(resources.get("CPU", 0), replicas)
        gpu_share = _compute_replica_share(resources.get("GPU", 0), replicas)
        serve.start(http_options={"host": host, "port": port})
        serve.run(application(settings, replicas, num_cpus=cpu_share, num_gpus=gpu_share), blocking=True)
    finally:
        ray.shutdown()


def _compute_replica_share(resource_count: float, replicas: int) -> float:
    """Return `resource_count / replicas`, rounded down to 2 decimals and capped at 1."""
    return min(1, math.floor(100 * resource_count / replicas) / 100)


def _format_record_for_driver(record: dict[str, Any]) -> str:
    """Serialize `record` as JSON that Ray forwards to the driver's standard output unchanged.

    Ray merges lines from different workers that are equal after removing each word that has a digit, unless nothing
    remains. It also consumes lines that contain its `__ray_tqdm_magic_token__` marker. With spaces and double
    underscores escaped, the line is one word, has digits in its timestamp, and cannot contain the marker.
    """
    line = json.dumps(record, separators=(",", ":"))
    return line.replace(" ", r"\u0020").replace("__", r"_\u005f")
