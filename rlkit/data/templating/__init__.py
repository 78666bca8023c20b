"""From a task's messages to the tokens of its prompt."""
