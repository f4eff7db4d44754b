"""Each kind of kernel, library call and transport runs on small inputs against NumPy before it is trusted."""
