"""Export to GGUF, for llama.cpp and Ollama. Its modules need the extra `gguf`."""
