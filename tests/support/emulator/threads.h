// What the scheduler of fibers and the compiled kernels share.
struct Machine {
    struct { unsigned x; } thread, block;
    const char *fault;
    void (*meet_warp)(), (*meet_block)();
    unsigned long long posts[1024][6];  // what each thread shows the rest of its warp
    struct Copy { void *to; const void *from; } copies[128][256];
    int copies_started[1024];
    alignas(16) unsigned char shared[228 << 10];
};

typedef void (*Entry)(Machine *, void **arguments);
