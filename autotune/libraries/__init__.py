"""The config files of other libraries: aiter, and the fused MoE of vLLM and SGLang."""
