"""Running a program on an NVIDIA GPU. Only `library.py` imports CuPy, and only when a GPU is looked for."""
