"""Whether a vision-language model looks at its images. This attaches to rlkit as a plugin would."""

from rlkit.grounding import components  # noqa: F401  (importing registers them)
