{# How the groups of a persistent kernel wait for each other. Nothing promises that they all run at
   once, so a wait gives up, and sets `stalled`. The run then ends, with results of no worth. #}
typedef struct {
    __global uint* counter;  // Of the groups that have finished a step. 0 if there is none to await.
    uint target;
    volatile __global int* stalled;
} Gate;

{% if hardware.has_ptx %}
FUNCTION uint acquire(__global uint* counter)
{
    uint value;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"((ulong)counter) : "memory");
    return value;
}

FUNCTION void release(__global uint* counter)
{
    asm volatile("red.release.gpu.global.add.u32 [%0], 1;" : : "l"((ulong)counter) : "memory");
}

FUNCTION uint nanoseconds(void)
{
    uint value;
    asm volatile("mov.u32 %0, %%globaltimer_lo;" : "=r"(value));
    return value;
}

// Opaque, or the compiler would work out every stage's indexes at the start, and spill them.
FUNCTION uint thread_number(void)
{
    uint value;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(value));
    return value % {{ hardware.group_size }};
}
{% else %}
FUNCTION uint acquire(__global uint* counter) { return atomic_or(counter, 0); }
FUNCTION void release(__global uint* counter) { atomic_inc(counter); }
FUNCTION uint nanoseconds(void) { return 0; }
FUNCTION uint thread_number(void) { return get_local_id(0); }
{% endif %}

FUNCTION void pass(const Gate gate)
{
    if (gate.counter) {
        uint tries = 0;
        #pragma unroll 1
        while (acquire(gate.counter) != gate.target) {
            if (++tries % 1024 == 0 && (tries >= {{ most_tries }} || *gate.stalled)) {
                atomic_or(gate.stalled, 1);
                break;
            }
        }
    }
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
}

#define WAIT_FOR_INPUTS pass(gate)
