"""Starting a plan's models: its cluster, and each of those that it names."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass, replace

from rlkit.cluster.restarts import Restarts
from rlkit.core.protocols import Chunks, Cluster, Inference, ModelName
from rlkit.model.classifier import Classifier
from rlkit.model.pretrained import Pretrained
from rlkit.model.spec import PolicySpec
from rlkit.plan import Plan
from rlkit.records.terminal import Terminal
from rlkit.recovery.backoff import BackingOff, Retrying
from rlkit.tasks.named import LanguageModel, Models, Reach
from rlkit.tasks.rendering import Renderer


@dataclass(frozen=True)
class Running:
    cluster: BackingOff
    language: dict[str, LanguageModel]
    models: Models  # those, and the classifiers


@asynccontextmanager
async def started(plan: Plan, restarts: Restarts, terminal: Terminal) -> AsyncIterator[Running]:
    """Each back end is imported only when it is used."""
    assert plan.pretrained
    settings, cast, spec = plan.settings, plan.cast, _policy_spec(plan)
    chunks = Chunks(spec.max_sequences, spec.micro_batch_tokens)
    named = {name: model for name, model in cast.opened.items() if not model.classifier and name != "critic"}
    specs = {name: _frozen_spec(spec, model) for name, model in named.items()}
    served = {name: own for name, own in specs.items() if settings.models[name].backend == "vllm"}

    def language(name: str, backend: Inference, part: ModelName, model: Pretrained) -> LanguageModel:
        positions = served[name].max_length - 1 if name in served else model.reach(plan.max_length)
        reach = Reach(model.config.vocab_size, positions, cast.scoring_refusal(name))
        return LanguageModel(name, backend, part, plan.rules.renderer, reach)

    async with AsyncExitStack() as stack:
        backend, engines = await _cluster(plan, spec, served, restarts, stack, terminal)
        cluster = BackingOff(backend, chunks, plan.placement.hardware, terminal.warn)
        parts: dict[ModelName, bool] = {"policy": True, "reference": spec.with_reference, "critic": bool(spec.critic)}
        found = {str(p): language(p, cluster, p, cast.opened.get(p, plan.pretrained)) for p in parts if parts[p]}
        for name, model in named.items():
            own: Inference
            if settings.models[name].url:
                from rlkit.cluster.endpoint import Endpoint

                own = Endpoint(name, settings.models[name], specs[name].stop_ids)
            else:
                own = engines.get(name) or _embedded(specs[name], cast.device(name, plan.placement), stack, terminal)
            found[name] = language(name, Retrying(own, chunks, terminal.warn), "policy", model)
        classifiers = {name: _classifier(plan, name) for name, model in cast.opened.items() if model.classifier}
        yield Running(cluster, found, Models({**found, **classifiers}))


async def _cluster(
    plan: Plan,
    spec: PolicySpec,
    served: dict[str, PolicySpec],
    restarts: Restarts,
    stack: AsyncExitStack,
    terminal: Terminal,
) -> tuple[Cluster, Mapping[str, Inference]]:
    placement, settings = plan.placement, plan.settings
    if placement.backend == "embedded":
        return _embedded(spec, placement.device, stack, terminal), {}

    from rlkit.cluster.local_ray import local_ray

    stack.enter_context(local_ray())
    from rlkit.cluster.ray_cluster import Layout, RayCluster

    layout = Layout(placement.learners, placement.zero_stage, settings.plugins, settings.cluster.deadline)
    engines = {name: own.for_sampler() for name, own in served.items()}
    cluster = await stack.enter_async_context(RayCluster.start(spec, layout, restarts, engines))
    if cluster.note:
        terminal.warn(cluster.note)
    return cluster, cluster.named


def _embedded(spec: PolicySpec, device: str, stack: AsyncExitStack, terminal: Terminal) -> Cluster:
    from rlkit.cluster.embedded import EmbeddedCluster

    cluster = stack.enter_context(closing(EmbeddedCluster(spec, device)))
    if cluster.note:
        terminal.warn(cluster.note)
    return cluster


def _classifier(plan: Plan, name: str) -> Classifier:
    model, device = plan.cast.opened[name], plan.cast.device(name, plan.placement)
    renderer = Renderer(model.tokenizer, {})
    return Classifier(model, device, lambda messages: renderer.encode(messages, reply_follows=False)[1])


def _frozen_spec(policy: PolicySpec, model: Pretrained) -> PolicySpec:
    """vLLM can only score a sequence that leaves it room for one more token."""
    length = min(policy.max_length + 1, model.max_positions or policy.max_length + 1)
    own = replace(policy, folder=model.folder, key=model.key, stop_ids=policy.stop_ids | model.stop_ids)
    return replace(own, max_length=length, with_reference=False, critic=None, frozen=True)


def _policy_spec(plan: Plan) -> PolicySpec:
    assert plan.pretrained
    rollout, trainer, critic = plan.settings.rollout, plan.settings.trainer, plan.cast.opened.get("critic")
    return PolicySpec(
        folder=plan.pretrained.folder,
        precision=plan.placement.precision,
        stop_ids=plan.pretrained.stop_ids,
        max_length=plan.max_length,
        temperature=rollout.temperature,
        max_sequences=rollout.max_sequences,
        micro_batch_tokens=trainer.micro_batch_tokens,
        objective=plan.algorithm.objective,
        weight_decay=trainer.weight_decay,
        max_grad_norm=trainer.max_grad_norm,
        with_reference=plan.cast.copies_the_policy,
        critic=plan.algorithm.critic if trainer.steps else None,
        critic_folder=critic.folder if critic else None,
    )
