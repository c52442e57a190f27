"""vLLM and SGLang: the layers whose configs they look up, the tasks that tune them, and their files."""
