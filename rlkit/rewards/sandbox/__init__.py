"""Running a model's code: with no network, none of the user's files or environment, and limits on what it may use."""
