"""The config files of other libraries: aiter, vLLM and SGLang."""
