"""Ways to run out of memory, on any back end."""

import torch

from rlkit.cluster.oom_retry import OomRetry
from rlkit.core.protocols import BatchLimits

SITES = ["forward", "backward"]


def backing_off(cluster, warnings, max_sequences=64, micro_batch_tokens=4096):
    return OomRetry(cluster, BatchLimits(max_sequences, micro_batch_tokens), "here", warnings.append)


def run_out(*_):
    torch.empty(1 << 60)  # the allocator's own error


def fail_once(policy, site, after=0):
    """In the middle of a pass, between the two layers, once `after` passes have gone well."""
    passes = []

    def between(tensor):
        passes.append(1)
        if len(passes) == after + 1:
            run_out() if site == "forward" else tensor.register_hook(run_out)

    if not (lean := policy.lean):
        policy.model.model.layers[0].register_forward_hook(lambda _, __, output: between(output))
        return

    def watched(embedded, positions, attend):
        def attending(layer, query, *rest):
            if layer == 1:
                between(query)
            return attend(layer, query, *rest)

        return lean(embedded, positions, attending)

    watched.embed = lean.embed
    policy.lean = watched
