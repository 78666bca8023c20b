"""A run's environment and tools, from the config to the `EpisodeConfig` of its episodes."""

from dataclasses import replace
from typing import Any

from rlkit.config import registry
from rlkit.config.settings import Settings
from rlkit.core.context import Limits
from rlkit.core.errors import ConfigError
from rlkit.core.trace import Task
from rlkit.data.templating.image_tokens import Expander
from rlkit.data.templating.prompt_template import PromptTemplate
from rlkit.data.templating.rendering import Renderer
from rlkit.envs.chat import Chat, EpisodeConfig
from rlkit.envs.tools import Tool, Toolbox


@registry.environment("tool_loop")
async def tool_loop(task: Task, chat: Chat) -> None:
    """Answer the model's calls to `task.tools` until it makes none. Without tools, that is a single turn."""
    await chat.reply()
    while await chat.call_tools():
        await chat.reply()


class EnvSpec:
    def __init__(self, settings: Settings, limits: Limits) -> None:
        (environment,) = registry.environment.build(settings.task.environment, "task.environment", limits)
        if not environment.is_async or environment.arity != 2:
            raise ConfigError(f"task.environment: '{environment.name}' must be an `async def` of a task and a chat.")
        tools = registry.tool.build(settings.task.tools, "task.tools", limits)
        self.settings, self.environment = settings, environment
        self.tools = {tool.name: Tool(tool) for tool in tools}
        self.components = [environment, *tools]
        self.single_turn = environment.target is tool_loop and not tools
        self.room = 0 if self.single_turn else settings.rollout.max_observation_tokens

    def episode_config(
        self, tokenizer: Any, prompt_template: PromptTemplate, positions: int | None, expander: Expander | None = None
    ) -> EpisodeConfig:
        task, rollout = self.settings.task, self.settings.rollout
        template_kwargs = self.settings.model.chat_template_kwargs
        renderer = Renderer(tokenizer, template_kwargs, prompt_template, raw=task.raw_prompts, expander=expander)
        if not self.single_turn and (renderer.raw or not tokenizer.is_fast):
            raise ConfigError(
                "task.environment: more than one turn needs a chat template and a tokenizer.json, and "
                "task.raw_prompts=false."
            )
        toolbox = Toolbox(self.tools, "hermes")
        if self.tools:
            renderer.template_kwargs = {**template_kwargs, "tools": [tool.schema for tool in self.tools.values()]}
            shown = renderer.encode([{"role": "user", "content": "?"}], reply_follows=True)[0]
            is_hermes = "<tool_call>" in shown and '"arguments"' in shown and all(name in shown for name in self.tools)
            if task.tool_format == "hermes" and not is_hermes:
                raise ConfigError(
                    "task.tool_format: the model's chat template does not ask for Hermes calls. Set it to plain."
                )
            if task.tool_format == "plain" or not is_hermes:
                toolbox = replace(toolbox, format="plain")
                del renderer.template_kwargs["tools"]
                renderer.prompt_template = replace(prompt_template, manual=toolbox.manual)
        forks = self.environment.traits.forks
        return EpisodeConfig(renderer, toolbox, forks, rollout.max_turns, rollout.max_tool_tokens, self.room, positions)
