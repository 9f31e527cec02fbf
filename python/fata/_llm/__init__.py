"""fata.LLM: text generation with a checkpoint, or with a model that transformers has loaded."""
