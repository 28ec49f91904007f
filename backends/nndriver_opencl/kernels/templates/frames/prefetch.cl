{# A persistent kernel has too few threads to hide a wait for memory, so it asks early. #}
{% if hardware.has_ptx %}
FUNCTION void prefetch_to_l2(ulong address)
{
    asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
}

// Opaque, or the compiler would put off the arithmetic until the value is used.
FUNCTION float4 computed_here(float4 value)
{
    float x = value.x, y = value.y, z = value.z, w = value.w;
    asm volatile("" : "+f"(x), "+f"(y), "+f"(z), "+f"(w));
    return (float4)(x, y, z, w);
}
{% endif %}
{% if hardware.has_ptx and hardware.has_tensor_cores %}

// An asynchronous copy that nobody reads, since `prefetch.global.L1` was no quicker than nothing.
FUNCTION void prefetch_to_l1(ulong address)
{
    asm volatile("{ .shared .b32 sink; cp.async.ca.shared.global [sink], [%0], 4; }" : : "l"(address & ~3UL));
}

FUNCTION void finish_prefetches(void) { asm volatile("cp.async.wait_all;"); }
{% endif %}
