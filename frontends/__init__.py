"""Models from PyTorch, Hugging Face and `sw.nn`, as graphs."""
