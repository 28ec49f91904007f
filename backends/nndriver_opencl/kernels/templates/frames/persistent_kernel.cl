{# Many stages in one launch. Each step deals its tiles round the groups, and awaits only the steps
   that it conflicts with, so independent branches run together. #}
{% include "prelude.cl" +%}

{% include "gate.cl" +%}

{% include "prefetch.cl" +%}

{% include "transfers.cl" +%}

{% for kernel in stages %}
#undef OWN
#define OWN(name) name##_of_stage_{{ loop.index0 }}
{{ kernel.stage }}

{% endfor %}
// For each step: its length here, its stage, its tiles, what turns a group into its first tile,
// how many steps it awaits, each with its number of groups, its arguments, and its settings.
// An argument is an offset, or for a weight or variable its number.
__constant uint STEPS[] = {
{% for row in table %}
    {{ row | join(", ") }},
{% endfor %}
};

{% if prefetches %}
// For each step: two weights or variables of the next, each as its number and its cache lines.
__constant uint2 PREFETCHES[] = {
{% for pair in prefetches %}
    {% for number, lines in pair %}(uint2)({{ number }}, {{ lines }}), {% endfor +%}
{% endfor %}
};

{% endif %}
// `run` counts from 1, since the counters are never cleared. Steps before `first` are over.
{# Told the size of a group, NVIDIA's compiler saves registers for more groups on a unit, by having
   loads wait for each other. If it is not told, it takes up to 255, which 256 threads can have. #}
{% set is_size_stated = hardware.group_size > 256 or not hardware.has_ptx %}
__kernel{{ " __attribute__((reqd_work_group_size(%d, 1, 1)))" % hardware.group_size if is_size_stated }}
void {{ name }}(__global uchar* arena, const __global uchar* restrict constants,
    uint run, __global uint* counters, __global uint* times, uint first, uint last,
    const __global uint4* inputs, __global uint* input_signals, const Transfer fetched,
    __global uint4* outputs, __global uint* output_signals, const Transfer stored
{%- if binding_count %},
    const __global uchar* restrict bound
    {%- for block in range(binding_count) %}, {{ "const " if not writes_variables }}__global uchar* block{{ block }}{% endfor %}
{% endif %})
{
    __local long4 scratch[{{ scratch_length }}];
    const uint own = get_group_id(0);
    if (times && get_local_id(0) == 0) times[own] = nanoseconds();
{% if binding_count %}
    // The distance from `bound` to each weight or variable, from a table of its block and offset.
    // `bound` is the first block. So is `block0`, unless no other is in use: taking the address of
    // `bound` itself would stop the compiler from treating it as read-only.
    __local long distances[{{ binding_count }}];
    __local long* block_distances = (__local long*)scratch;
    if (block0) {
        // The blocks in use come first, and the others are null.
        if (get_local_id(0) == 0) do {
{% for block in range(binding_count) %}
{% if block % 8 == 7 %}
            if (!block{{ block }}) break;
{% endif %}
            block_distances[{{ block }}] = (long)block{{ block }} - (long)block0;
{% endfor %}
        } while (false);
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    #pragma unroll 1
    for (uint each = get_local_id(0); each < {{ binding_count }}; each += {{ hardware.group_size }}) {
        const uint2 place = ((const __global uint2*)(constants + {{ places_offset }}UL))[each];
        distances[each] = (block0 ? block_distances[place.x] : 0) + (long)place.y * {{ alignment }};
    }
    barrier(CLK_LOCAL_MEM_FENCE);
{% endif %}
    volatile __global int* stalled = (__global int*)(arena + {{ stalled_offset }}UL);
    if (inputs)
        fetch_inputs((__global uint4*)arena, inputs, fetched, input_signals, counters + {{ table | length * counter_stride }}, stalled);
    __constant uint* step = STEPS;
    #pragma unroll 1
    for (uint number = 0; number < last; ++number, step += step[0]) {
        const uint tiles = step[2], awaited = step[4];
        const uint first_tile = (own + step[3]) % {{ hardware.resident_groups }};
{% if prefetches %}
        if (thread_number() >= {{ hardware.group_size - 64 }}) {  // A warp takes the group's share of each.
            const uint2 next = PREFETCHES[number * 2 + thread_number() / 32 % 2];
            const uint share = (next.y + {{ hardware.resident_groups - 1 }}) / {{ hardware.resident_groups }};
            #pragma unroll 1
            for (uint at = 2 * own * share + thread_number() % 32; at < 2 * min((own + 1) * share, next.y); at += 32)
                prefetch_to_l2((ulong)bound + distances[next.x] + at * 64UL);
        }
{% endif %}
        if (number < first || first_tile >= tiles) continue;
        __constant uint* offsets = step + 5 + 2 * awaited;
        const uint thread = thread_number();
        Gate gate = {0, 0, stalled};
        if (thread < awaited && step[5 + 2 * thread] >= first) {
            gate.counter = counters + step[5 + 2 * thread] * {{ counter_stride }};
            gate.target = step[6 + 2 * thread] * run;
        }
        uint tile = first_tile;
        switch (step[1]) {
{% for kernel in stages %}
        case {{ loop.index0 }}:
            #pragma unroll 1
            do {
                stage_of_stage_{{ loop.index0 }}(
{% for each in kernel.parameters %}
{% if each.is_bound %}
{# A variable may change during the kernel, so its address must not follow from `bound`. #}
                    ({{ each.type }})({{ "bound" if each.is_constant else "block0" }} + distances[offsets[{{ loop.index0 }}]]),
{% else %}
                    ({{ each.type }})({{ each.buffer }} + (size_t)offsets[{{ loop.index0 }}] * {{ alignment }}),
{% endif %}
{% endfor %}
                    (__constant int*)offsets + {{ kernel.parameters | length }}, tile, thread{% for kind, start in local_starts(kernel) %}, (__local {{ kind }}*)(scratch + {{ start }}){% endfor %}, gate);
                gate.counter = 0;
                barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
            } while ({{ "(tile += %d) < tiles" % hardware.resident_groups if kernel.groups > hardware.resident_groups else "false" }});
            break;
{% endfor %}
        }
        if (thread == 0) {
            release(counters + number * {{ counter_stride }});
            if (times) times[(number + 1) * {{ hardware.resident_groups }} + own] = nanoseconds();
        }
    }
    if (outputs)
        store_outputs((__global uint4*)arena, outputs, stored, output_signals, counters + {{ (table | length + 1) * counter_stride }}, stalled);
{% if hardware.has_ptx and hardware.has_tensor_cores %}
    finish_prefetches();
{% endif %}
}
