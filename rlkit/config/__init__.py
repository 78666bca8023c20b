"""The checked settings of a job, and the registries that its components come from."""
