"""A learned monitor for the tiny model: the shipped head on random probes."""

import torch

from scopeguard.artifact.formats import REPLY_PROBE
from scopeguard.artifact.manifest import LearnedMonitorConfig
from scopeguard.compiler.training.monitor_head import SHIPPED_MONITOR_HEAD_PATH, CalibratedHead
from scopeguard.features.probe import KernelProbe
from scopeguard.features.projection import EMBEDDING_SIZE, TOPIC
from scopeguard.monitor.inputs import TOPICALITY_BIAS, TOPICALITY_WEIGHT
from support.scopes import replace_manifest, replace_thresholds

LEARNED_CONFIG = LearnedMonitorConfig(type="learned")


def use_learned_monitor(scope, threshold, seed=0):
    """Return a copy of `scope` whose manifest names the learned monitor, with the reply `threshold`."""
    generator = torch.Generator().manual_seed(seed)
    support = torch.nn.functional.normalize(torch.randn(16, TOPIC.stop, generator=generator))
    tensors = scope.tensors() | CalibratedHead.load(SHIPPED_MONITOR_HEAD_PATH).head.to_tensors()
    tensors |= KernelProbe(support, torch.randn(16, 1, generator=generator)).to_tensors(REPLY_PROBE)
    tensors[TOPICALITY_WEIGHT] = 0.3 * torch.randn(EMBEDDING_SIZE, 2, generator=generator)
    tensors[TOPICALITY_BIAS] = torch.full((2,), 0.5)
    return replace_thresholds(replace_manifest(scope, tensors, monitor=LEARNED_CONFIG), reply=threshold)
