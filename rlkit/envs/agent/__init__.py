"""Training an agent that was written for OpenAI's API, through an endpoint that samples from the policy."""
