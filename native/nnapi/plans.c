#include "nnapi/plans.h"

static void assign(nnd_buffer *buffer, nnd_bytes bytes) {
    nnd_clear(buffer);
    nnd_append(buffer, bytes);
}

/* Each call carries its length, so bytes that begin an accepted list are whole calls of it. */
static bool recall(plan_cache *cache, nnd_bytes calls, nnd_buffer *plan) {
    bool is_known = false;
    pthread_mutex_lock(&cache->lock);
    for (size_t each = 0; each < cache->count && !is_known; each++) {
        plan_entry *entry = &cache->entries[each];
        nnd_bytes accepted = nnd_view(&entry->calls);
        if (!plan && accepted.size > calls.size) accepted.size = calls.size;
        is_known = nnd_equal(accepted, calls);
        if (is_known && plan) {
            assign(plan, nnd_view(&entry->plan));
            entry->last_use = ++cache->uses;
        }
    }
    pthread_mutex_unlock(&cache->lock);
    return is_known;
}

static void remember(plan_cache *cache, nnd_bytes calls, nnd_bytes plan) {
    pthread_mutex_lock(&cache->lock);
    if (cache->count < MOST_PLANS) cache->count++;
    plan_entry *oldest = cache->entries;
    for (plan_entry *entry = cache->entries; entry < cache->entries + cache->count; entry++)
        if (entry->last_use < oldest->last_use) oldest = entry;
    assign(&oldest->calls, calls);
    assign(&oldest->plan, plan);
    if (oldest->calls.has_failed || oldest->plan.has_failed) nnd_clear(&oldest->calls);
    oldest->last_use = ++cache->uses;
    pthread_mutex_unlock(&cache->lock);
}

int check_calls(const remote *compilation, plan_cache *cache, const nnd_buffer *calls,
                nnd_buffer *plan) {
    int result = check_connection(compilation->link);
    if (result) return result;
    if (calls->has_failed) return ANEURALNETWORKS_OUT_OF_MEMORY;
    if (!recall(cache, nnd_view(calls), plan)) {
        nnd_buffer message = {0}, response = {0};
        nnd_append(&message, nnd_view(calls));
        result = ask(compilation, CHECK_EXECUTION, &message, &response);
        if (!result && plan) {
            nnd_bytes given = nnd_find(nnd_view(&response), RESPONSE_PLAN).content;
            assign(plan, given);
            remember(cache, nnd_view(calls), given);
        }
        nnd_free(&response);
    }
    return !result && plan && plan->has_failed ? ANEURALNETWORKS_OUT_OF_MEMORY : result;
}

void free_plans(plan_cache *cache) {
    for (size_t each = 0; each < cache->count; each++) {
        nnd_free(&cache->entries[each].calls);
        nnd_free(&cache->entries[each].plan);
    }
}
