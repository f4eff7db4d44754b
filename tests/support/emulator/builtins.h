// Further built-ins of CUDA, beside those of shim.h.
static int __clz(int x) { return x ? __builtin_clz(x) : 32; }
#define __grid_constant__

// The driver copies each parameter whole, from the address that it is given.
template <int ARGUMENTS> struct Batch;
template <int ARGUMENTS> static void call(void (*kernel)(Batch<ARGUMENTS>), void **arguments) {
    static_assert(sizeof(Batch<ARGUMENTS>) <= 4096);
    kernel(*(Batch<ARGUMENTS> *)*arguments);
}
