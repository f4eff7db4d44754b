// Runs a CUDA grid on one CPU thread. A block's threads are fibers, which give way only at barriers.
//
// A warp runs on until it meets the block's barrier, and odd blocks take their threads backwards, so a missing
// barrier gives wrong numbers. A barrier that not all threads reach is reported.
#undef _FORTIFY_SOURCE
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "threads.h"

namespace {
enum State { READY, AT_WARP_BARRIER, AT_BLOCK_BARRIER, FINISHED };
constexpr int MOST_THREADS = 1024, STACK_BYTES = 128 << 10;

struct Fiber {
    jmp_buf place;
    State state;
    bool exists;
} fibers[MOST_THREADS];

jmp_buf scheduler;
Machine machine;
Entry entry;
void **arguments;

void give_way(State state) {
    Fiber &own = fibers[machine.thread.x];
    own.state = state;
    if (!_setjmp(own.place)) _longjmp(scheduler, 1);
}

void live() {
    for (;;) {
        entry(&machine, arguments);
        give_way(FINISHED);
    }
}

void resume(unsigned thread) {
    machine.thread.x = thread;
    if (_setjmp(scheduler)) return;
    if (fibers[thread].exists) _longjmp(fibers[thread].place, 1);
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {malloc(STACK_BYTES), 0, STACK_BYTES};
    makecontext(&context, live, 0);
    fibers[thread].exists = true;
    setcontext(&context);
}

int count(unsigned first, unsigned threads, State state) {
    int found = 0;
    for (unsigned i = first; i < first + threads; i++) found += fibers[i].state == state;
    return found;
}

void run_block(unsigned threads, bool backwards) {
    for (int waiting = threads; waiting && !machine.fault;) {
        for (unsigned start = 0; start < threads; start += 32) {
            const unsigned first = backwards ? threads - 32 - start : start;
            for (int meeting = 32; meeting == 32;) {
                for (unsigned lane = 0; lane < 32; lane++) resume(first + (backwards ? 31 - lane : lane));
                meeting = count(first, 32, AT_WARP_BARRIER);
                if (meeting % 32) machine.fault = "only some lanes of a warp reached a shuffle";
            }
        }
        waiting = count(0, threads, AT_BLOCK_BARRIER);
        if (waiting % threads) machine.fault = "only some threads of a block reached __syncthreads";
    }
}
}  // namespace

// Returns what went wrong, or null.
extern "C" const char *launch(Entry kernel, void **given, unsigned blocks, unsigned threads, unsigned shared_bytes) {
    entry = kernel, arguments = given;
    machine.fault = nullptr;
    machine.meet_warp = [] { give_way(AT_WARP_BARRIER); };
    machine.meet_block = [] { give_way(AT_BLOCK_BARRIER); };
    for (unsigned block = 0; block < blocks && !machine.fault; block++) {
        machine.block.x = blocks - 1 - block;
        memset(machine.shared, 0xFF, shared_bytes);
        run_block(threads, block % 2);
        for (unsigned thread = 0; thread < threads; thread++)
            if (machine.copies_started[thread]) machine.fault = "a thread ended with a copy under way";
    }
    memset(machine.copies_started, 0, sizeof machine.copies_started);
    return machine.fault;
}
