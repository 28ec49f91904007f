// A copy for memory that a GPU reads next, which Python has no way to write.
#include <stdint.h>
#include <string.h>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

enum { LINE = 64 };

// As memcpy, but past the CPU's caches, out of which the bus reads at half its speed.
__attribute__((visibility("default"))) void nndriver_copy_uncached(char *target, const char *source,
                                                                   size_t size) {
    size_t done = 0;
#ifdef __SSE2__
    if (size >= 2 * LINE) {
        done = -(uintptr_t)target % LINE;
        memcpy(target, source, done);
        for (; done + LINE <= size; done += LINE) {
            const __m128i *from = (const __m128i *)(source + done);
            __m128i *to = (__m128i *)(target + done);
            const __m128i a = _mm_loadu_si128(from), b = _mm_loadu_si128(from + 1);
            const __m128i c = _mm_loadu_si128(from + 2), d = _mm_loadu_si128(from + 3);
            _mm_stream_si128(to, a);
            _mm_stream_si128(to + 1, b);
            _mm_stream_si128(to + 2, c);
            _mm_stream_si128(to + 3, d);
        }
        _mm_sfence();
    }
#endif
    memcpy(target + done, source + done, size - done);
}
