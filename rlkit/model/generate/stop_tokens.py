"""The tokens that end a reply: those that a model declares, its chat template's, and the user's."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlkit.core.errors import ConfigError

# Texts to find again in a template's output.
_QUESTION, _THOUGHT, _REPLY, _FOLLOW_UP = "rlkit7question", "rlkit7thought", "rlkit7reply", "rlkit7follow"


def declared_stop_ids(folder: Path, config: Any, tokenizer: Any) -> frozenset[int]:
    """Nothing else is taken from the checkpoint's generation config."""
    file = folder / "generation_config.json"
    declared = json.loads(file.read_text()).get("eos_token_id") if file.exists() else None
    ids: set[int | None] = {tokenizer.eos_token_id}
    source = getattr(config, "eos_token_id", None) if declared is None else declared
    ids.update(source if isinstance(source, list) else [source])
    return frozenset(token for token in ids if token is not None)


def template_stop_ids(tokenizer: Any, template_kwargs: dict[str, Any], declared: frozenset[int]) -> frozenset[int]:
    """The tokens with which the template ends an assistant's turn, where no declared one would end it."""
    question, follow_up = ({"role": "user", "content": text} for text in (_QUESTION, _FOLLOW_UP))
    reply = {"role": "assistant", "content": _REPLY}
    call = {"type": "function", "id": "rlkit7abc", "function": {"name": "tool", "arguments": {"text": _REPLY}}}

    def after(marker: str, *messages: dict[str, Any]) -> list[int]:
        """The added tokens between a message's text and the next one's."""
        text = _rendered(tokenizer, list(messages), template_kwargs).partition(marker)[2]
        text = text.partition(_REPLY)[0].partition(_FOLLOW_UP)[0]
        added = {index for index, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}
        return [token for token in tokenizer.encode(text, add_special_tokens=False) if token in added]

    # A token that also ends the reasoning, as gpt-oss's `<|end|>` does, would cut a reply off before its answer.
    reasoned = reply | dict.fromkeys(("thinking", "reasoning", "reasoning_content"), _THOUGHT)
    within_a_turn = after(_THOUGHT, question, reasoned)
    at_the_end = [token for token in after(_REPLY, question, reply) if token not in within_a_turn]
    between_turns = [token for token in after(_REPLY, question, reply, follow_up) if token not in within_a_turn]
    if not at_the_end:  # GLM ends a turn by opening the next one
        return frozenset(between_turns[:1])
    # Phi-3 adds EOS after the last turn alone.
    ending = [token for token in at_the_end if token in between_turns] or at_the_end
    found = set()
    if declared.isdisjoint(ending):
        # The first may only close a part of the reply, as `</answer>` does. One that ends the user's turn too cannot.
        ends_a_question = after(_QUESTION, question, reply)
        found.add(next((token for token in ending if token in ends_a_question), ending[0]))
    after_a_call = after(_REPLY, question, {"role": "assistant", "content": "", "tool_calls": [call]})
    if (declared | found).isdisjoint(after_a_call):
        found.update(after_a_call[-1:])
    return frozenset(found)


def given_stop_ids(tokenizer: Any, tokens: Iterable[int | str], vocabulary: int) -> frozenset[int]:
    """The ids of `model.stop_tokens`. `vocabulary` is the number of rows in the model's output layer."""
    ids = frozenset(token if isinstance(token, int) else _single_token(tokenizer, token) for token in tokens)
    if beyond := sorted(token for token in ids if token >= vocabulary):
        raise ConfigError(
            f"model.stop_tokens: the model cannot sample the id {beyond[0]}, since its ids end at {vocabulary - 1}."
        )
    return ids


def _single_token(tokenizer: Any, text: str) -> int:
    if (added := tokenizer.get_added_vocab().get(text)) is not None:
        return added
    ids = tokenizer.encode(text, add_special_tokens=False)
    if len(ids) == 1 and tokenizer.decode(ids).strip() == text.strip():  # and so not the unknown token
        return ids[0]
    raise ConfigError(
        f"model.stop_tokens: {text!r} is not a single token. The tokenizer splits it into "
        f"{tokenizer.convert_ids_to_tokens(ids)}, with the ids {ids}. Give one token, as text or as its id."
    )


def _rendered(tokenizer: Any, messages: list[dict[str, Any]], template_kwargs: dict[str, Any]) -> str:
    """Empty if the template has no place for the reply. Some take content only as a list of parts."""
    in_parts = [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in messages]
    for conversation in (messages, in_parts) if tokenizer.chat_template else ():
        with suppress(Exception):  # a template can raise anything, at a tool call or at a second turn
            text = tokenizer.apply_chat_template(conversation, tokenize=False, **template_kwargs)
            if _REPLY in text:
                return text
    return ""
