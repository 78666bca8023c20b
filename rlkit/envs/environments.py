"""The built-in environment."""

from rlkit.config import registry
from rlkit.core.trace import Task
from rlkit.envs.chat import Chat


@registry.environment("tool_loop")
async def tool_loop(task: Task, chat: Chat) -> None:
    """Answer the model's calls to `task.tools` until it makes none. Without tools, that is a single turn."""
    await chat.reply()
    while await chat.call_tools():
        await chat.reply()
