/* Moves a partition's tensors between LiteRT and the service. It needs the connection's lock. */
#ifndef NND_TENSORS_H
#define NND_TENSORS_H

#include "delegate/partition.h"

/* Gives LiteRT the outputs' types and shapes, or leaves a shape to each run. */
bool declare_outputs(const partition_model *model, TfLiteContext *context, nnd_error *error);
/* Copies the inputs to the pool, runs the model, and copies its outputs back. */
bool run_model(partition *self, const partition_model *model, TfLiteContext *context,
               nnd_error *error);

#endif
