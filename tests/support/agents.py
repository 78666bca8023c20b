"""Agents as people write them, which know nothing of rlkit. As a script, it asks twice, and streams if told to."""

import json
import sys

from openai import AsyncOpenAI, OpenAI

PARAMETERS = {"type": "object", "properties": {"expression": {"type": "string"}}}
TOOLS = [
    {"type": "function", "function": {"name": "calculator", "description": "Works out sums.", "parameters": PARAMETERS}}
]


def client_of(endpoint, **options):
    return OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key, **options)


def with_calculator(task, endpoint):
    messages = [*task.messages]
    with client_of(endpoint) as client:
        while True:
            with client.chat.completions.stream(model="any", messages=messages, tools=[STRICT]) as stream:
                message = stream.get_final_completion().choices[0].message
            if not message.tool_calls:
                return message.content
            messages.append(message.model_dump() | {"content": None})
            for call in messages[-1]["tool_calls"]:
                call["function"]["arguments"] = str(json.loads(call["function"]["arguments"]))
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": "42"})


STRICT = {"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}


async def on_the_agents_sdk(task, endpoint):
    from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool

    @function_tool
    def calculator(expression: str) -> str:
        """Works out sums."""
        return "42"

    async with AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
        model = OpenAIChatCompletionsModel("any", client)
        agent = Agent(name="solver", instructions="Be brief.", tools=[calculator], model=model)
        first = await Runner.run(agent, task.messages[-1]["content"])
        return (await Runner.run(agent, [*first.to_input_list(), {"role": "user", "content": "Sure?"}])).final_output


if __name__ == "__main__":
    messages, streams = [{"role": "user", "content": sys.stdin.read()}], "--stream" in sys.argv
    for _ in range(2):
        reply = OpenAI().chat.completions.create(model="any", messages=messages, max_tokens=5, stream=streams)
        text = "".join(c.choices[0].delta.content or "" for c in reply) if streams else reply.choices[0].message.content
        messages += [{"role": "assistant", "content": text}, {"role": "user", "content": "Go on."}]
    print("finished")
