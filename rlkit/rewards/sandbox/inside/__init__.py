"""Programs that run within the sandbox. They are sent as text, so they import nothing of rlkit's."""
