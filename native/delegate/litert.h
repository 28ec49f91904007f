/* The part of LiteRT's C interface that a delegate needs, so that building needs no LiteRT.
 *
 * The layouts are those of tflite/core/c/common.h, and are the same from version 2.14 on. A struct
 * that only LiteRT allocates may stop after its last member that is used here.
 */
#ifndef NND_LITERT_H
#define NND_LITERT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef enum { kTfLiteOk = 0, kTfLiteError = 1 } TfLiteStatus;

enum { kTfLiteOptionalTensor = -1 };
enum { kTfLiteMmapRo = 1, kTfLiteArenaRw = 2, kTfLiteDynamic = 4, kTfLitePersistentRo = 5 };
enum { kTfLiteAffineQuantization = 1, kTfLiteBlockwiseQuantization = 2 };
enum { kTfLiteDelegateFlagsAllowDynamicTensors = 1 };

typedef struct TfLiteContext TfLiteContext;
typedef struct TfLiteDelegate TfLiteDelegate;

/* LiteRT frees these with `free`. */
typedef struct {
    int size;
    int data[];
} TfLiteIntArray;

typedef struct {
    int size;
    float data[];
} TfLiteFloatArray;

typedef struct {
    TfLiteFloatArray *scale;
    TfLiteIntArray *zero_point;
    int32_t quantized_dimension;
} TfLiteAffineQuantization;

typedef struct {
    int32_t scale, zero_point, blocksize;
} TfLiteBlockwiseQuantization;

typedef struct {
    int format, dense_size;
    TfLiteIntArray *array_segments, *array_indices;
} TfLiteDimensionMetadata;

typedef struct {
    TfLiteIntArray *traversal_order, *block_map;
    TfLiteDimensionMetadata *dim_metadata;
    int dim_metadata_size;
} TfLiteSparsity;

typedef struct {
    int type;
    void *data;
    TfLiteIntArray *dims;
    float scale;
    int32_t zero_point;
    int allocation_type;
    size_t bytes;
    const void *allocation;
    const char *name;
    TfLiteDelegate *delegate;
    int buffer_handle;
    bool data_is_stale, is_variable;
    struct {
        int type;
        void *params;
    } quantization;
    TfLiteSparsity *sparsity;
    const TfLiteIntArray *dims_signature;
} TfLiteTensor;

typedef struct {
    TfLiteIntArray *inputs, *outputs, *intermediates, *temporaries;
    void *user_data, *builtin_data;
    const void *custom_initial_data;
    int custom_initial_data_size;
} TfLiteNode;

typedef struct {
    void *(*init)(TfLiteContext *context, const char *buffer, size_t length);
    void (*free)(TfLiteContext *context, void *buffer);
    TfLiteStatus (*prepare)(TfLiteContext *context, TfLiteNode *node);
    TfLiteStatus (*invoke)(TfLiteContext *context, TfLiteNode *node);
    void *profiling_string;
    int32_t builtin_code;
    const char *custom_name;
    int version;
    void *registration_external, *async_kernel;
    uint64_t inplace_operator;
} TfLiteRegistration;

typedef struct {
    TfLiteDelegate *delegate;
    TfLiteIntArray *nodes_to_replace, *input_tensors, *output_tensors;
} TfLiteDelegateParams;

struct TfLiteContext {
    size_t tensors_size;
    TfLiteStatus (*GetExecutionPlan)(TfLiteContext *context, TfLiteIntArray **plan);
    TfLiteTensor *tensors;
    void *impl_;
    /* It takes over `shape`. */
    TfLiteStatus (*ResizeTensor)(TfLiteContext *context, TfLiteTensor *tensor,
                                 TfLiteIntArray *shape);
    void (*ReportError)(TfLiteContext *context, const char *format, ...);
    void *AddTensors;
    TfLiteStatus (*GetNodeAndRegistration)(TfLiteContext *context, int index, TfLiteNode **node,
                                           TfLiteRegistration **registration);
    TfLiteStatus (*ReplaceNodeSubsetsWithDelegateKernels)(TfLiteContext *context,
                                                          TfLiteRegistration registration,
                                                          const TfLiteIntArray *nodes,
                                                          TfLiteDelegate *delegate);
    int recommended_num_threads;
    void *GetExternalContext, *SetExternalContext;
    bool allow_fp32_relax_to_fp16;
    void *profiler, *AllocatePersistentBuffer, *AllocateBufferForEval;
    void *RequestScratchBufferInArena, *GetScratchBuffer, *ResizeTensorExplicit;
    TfLiteStatus (*PreviewDelegatePartitioning)(TfLiteContext *context, const TfLiteIntArray *nodes,
                                                TfLiteDelegateParams **partitions, int *count);
};

struct TfLiteDelegate {
    void *data_;
    TfLiteStatus (*Prepare)(TfLiteContext *context, TfLiteDelegate *delegate);
    void *CopyFromBufferHandle, *CopyToBufferHandle, *FreeBufferHandle;
    int64_t flags;
    void *opaque_delegate_builder;
};

#endif
