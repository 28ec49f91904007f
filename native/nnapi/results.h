/* A result code cannot name its cause, so that goes to stderr, as it goes to Android's log. */
#ifndef NND_NNAPI_RESULTS_H
#define NND_NNAPI_RESULTS_H

#include "client/error.h"
#include "nnapi/NeuralNetworks.h"

/* Each prints the cause, and gives the code. */
int refuse(int code, const char *cause);
int result_of(const nnd_error *error);

#endif
