"""OpenAI's Chat Completions, with each agent as a model."""
