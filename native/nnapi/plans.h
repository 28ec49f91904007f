/* Remembers the service's verdicts on executions, so that one which is set up like an earlier one
 * costs no call. An execution is a serialized NdkExecution: the calls that were made on it. */
#ifndef NND_NNAPI_PLANS_H
#define NND_NNAPI_PLANS_H

#include "nnapi/remote.h"

enum { MOST_PLANS = 64 };

typedef struct {
    /* They end with a start. */
    nnd_buffer calls;
    nnd_buffer plan;
    uint64_t last_use;
} plan_entry;

/* Of one compilation. */
typedef struct {
    pthread_mutex_t lock;
    uint64_t uses;
    size_t count;
    plan_entry entries[MOST_PLANS];
} plan_cache;

/* Whether the NDK accepts the calls. If the last is a start, pass `plan` to get the NdkPlan. */
int check_calls(const remote *compilation, plan_cache *cache, const nnd_buffer *calls,
                nnd_buffer *plan);
void free_plans(plan_cache *cache);

#endif
