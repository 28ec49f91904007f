{# How a persistent kernel fetches a run's inputs from the host's memory, and stores its outputs
   there. A group moves a piece at a time, and each piece has a signal in the host's memory. #}
typedef struct {
    uint in_arena, on_host, count;  // In vectors of 16 bytes.
    uint number;  // Counts from 1. A signal that holds it says that its piece is in host memory.
} Transfer;

{% if hardware.has_ptx %}
FUNCTION uint read_signal(__global uint* signal)
{
    uint value;
    asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"((ulong)signal) : "memory");
    return value;
}

FUNCTION void write_signal(__global uint* signal, uint value)
{
    asm volatile("st.release.sys.global.u32 [%0], %1;" : : "l"((ulong)signal), "r"(value) : "memory");
}

FUNCTION uint4 read_host(const __global uint4* from)
{
    uint x, y, z, w;
    asm volatile("ld.relaxed.sys.global.v4.u32 { %0, %1, %2, %3 }, [%4];"
        : "=r"(x), "=r"(y), "=r"(z), "=r"(w) : "l"((ulong)from) : "memory");
    return (uint4)(x, y, z, w);
}
{% else %}
FUNCTION uint read_signal(__global uint* signal) { return atomic_or(signal, 0); }
FUNCTION void write_signal(__global uint* signal, uint value) { atomic_xchg(signal, value); }
FUNCTION uint4 read_host(const __global uint4* from) { return *from; }
{% endif %}

{% set together = [ceil_div(piece_vectors, hardware.group_size), 4] | min %}
{% macro for_each_piece() %}
#pragma unroll 1
for (uint piece = get_group_id(0); piece < pieces; piece += {{ hardware.resident_groups }})
{%- endmacro %}
// Without `signals`, the inputs are all there already.
FUNCTION void fetch_inputs(__global uint4* arena, const __global uint4* inputs, const Transfer transfer,
    __global uint* signals, __global uint* counter, volatile __global int* stalled)
{
    const uint thread = thread_number(), pieces = (transfer.count + {{ piece_vectors - 1 }}) / {{ piece_vectors }};
    {{ for_each_piece() | indent(4) }} {
        if (thread == 0 && signals) {
            uint tries = 0;
            #pragma unroll 1
            while (read_signal(signals + piece * {{ signal_stride }}) != transfer.number) {
                if (++tries == {{ most_host_tries }}) {
                    atomic_or(stalled, {{ late_inputs }});
                    break;
                }
            }
        }
        barrier(CLK_GLOBAL_MEM_FENCE);
        const uint end = min((piece + 1) * {{ piece_vectors }}, transfer.count);
        #pragma unroll 1
        for (uint first = piece * {{ piece_vectors }} + thread; first < end; first += {{ together * hardware.group_size }}) {
            uint4 held[{{ together }}] = {0};  // The bus takes over a microsecond to answer.
            #pragma unroll
            for (uint each = 0, at = first; each < {{ together }}; ++each, at += {{ hardware.group_size }})
                if (at < end) held[each] = read_host(inputs + transfer.on_host + at);
            #pragma unroll
            for (uint each = 0, at = first; each < {{ together }}; ++each, at += {{ hardware.group_size }})
                if (at < end) arena[transfer.in_arena + at] = held[each];
        }
        barrier(CLK_GLOBAL_MEM_FENCE);
        if (thread == 0) release(counter);
    }
    const Gate gate = {thread == 0 ? counter : 0, pieces * transfer.number, stalled};
    pass(gate);
}

// After a stall, a piece gets no signal: another group may have stored `stalled` before it was set.
FUNCTION void store_outputs(const __global uint4* arena, __global uint4* outputs, const Transfer transfer,
    __global uint* signals, __global uint* counter, volatile __global int* stalled)
{
    const uint thread = thread_number(), pieces = (transfer.count + {{ piece_vectors - 1 }}) / {{ piece_vectors }};
    const Gate gate = {thread == 0 ? counter : 0, {{ hardware.resident_groups }} * transfer.number, stalled};
    if (thread == 0) release(counter);
    {{ for_each_piece() | indent(4) }} {
        pass(gate);
        const bool signals_it = thread == 0 && !*stalled;
        const uint end = min((piece + 1) * {{ piece_vectors }}, transfer.count);
        #pragma unroll {{ together }}
        for (uint at = piece * {{ piece_vectors }} + thread; at < end; at += {{ hardware.group_size }})
            outputs[transfer.on_host + at] = arena[transfer.in_arena + at];
        barrier(CLK_GLOBAL_MEM_FENCE);
        if (signals_it) write_signal(signals + piece * {{ signal_stride }}, transfer.number);
    }
}
