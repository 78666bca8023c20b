"""A user's data as tasks: reading files, finding columns and rendering prompts."""
