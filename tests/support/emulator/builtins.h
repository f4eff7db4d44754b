// Further built-ins of CUDA, beside those of shim.h.
static int __clz(int x) { return x ? __builtin_clz(x) : 32; }
