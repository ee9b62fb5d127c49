// As much of NVIDIA's driver as Triton calls. It poses as an H100, refuses what the driver's reference says
// the real one refuses, and runs nothing: each launch goes to a callback.

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "cuda.h"

enum { DEFAULT_SHARED_BYTES = 48 * 1024, MOST_SHARED_BYTES = 227 * 1024, MOST_THREADS = 1024 };

#define REQUIRE(condition) \
    if (!(condition)) return refuse(#condition)

// What a CUfunction points to.
typedef struct {
    char *name;
    unsigned allowed_shared_bytes;
} Function;

// What a CUtensorMap holds here. Sizes are innermost first.
typedef struct {
    uint64_t address, dtype, width, height, row_bytes, box_width, box_height;
} TensorMap;

typedef void (*LaunchCallback)(const char *name, CUfunction function, unsigned programs, unsigned threads,
                               unsigned shared_bytes, void **parameters);

static LaunchCallback launch_callback;
static const char *last_refusal = "no error";

void set_launch_callback(LaunchCallback callback) { launch_callback = callback; }

static CUresult refuse(const char *condition) {
    last_refusal = condition;
    return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = last_refusal;
    return CUDA_SUCCESS;
}

// One device, with one context that is always current.

#define ANSWER(name, parameters, statement) \
    CUresult name parameters {              \
        statement;                          \
        return CUDA_SUCCESS;                \
    }

ANSWER(cuDriverGetVersion, (int *version), *version = CUDA_VERSION)
ANSWER(cuDeviceGet, (CUdevice *device, int ordinal), *device = 0)
ANSWER(cuCtxGetDevice, (CUdevice *device), *device = 0)
ANSWER(cuCtxGetCurrent, (CUcontext *context), *context = (CUcontext)&launch_callback)
ANSWER(cuDevicePrimaryCtxRetain, (CUcontext *context, CUdevice device), cuCtxGetCurrent(context))
ANSWER(cuCtxSetCurrent, (CUcontext context), )
ANSWER(cuCtxGetLimit, (size_t *value, CUlimit limit), *value = 0)
ANSWER(cuCtxSetLimit, (CUlimit limit, size_t value), )
ANSWER(cuStreamIsCapturing, (CUstream stream, CUstreamCaptureStatus *status), *status = 0)
ANSWER(cuModuleLoadData, (CUmodule *module, const void *image), *module = (CUmodule)image)
ANSWER(cuModuleUnload, (CUmodule module), )
ANSWER(cuFuncSetCacheConfig, (CUfunction function, CUfunc_cache config), )
// Host memory stands in for the device's.
ANSWER(cuPointerGetAttribute, (void *value, CUpointer_attribute attribute, CUdeviceptr pointer),
       *(CUdeviceptr *)value = pointer)

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = MOST_SHARED_BYTES; break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: *value = MOST_SHARED_BYTES + 1024; break;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: *value = 65536; break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = 132; break;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: *value = 32; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = 9; break;
    default: *value = 0;
    }
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *handle, CUmodule module, const char *name) {
    Function *function = malloc(sizeof(Function));
    *function = (Function){strdup(name), DEFAULT_SHARED_BYTES};
    *handle = (CUfunction)function;
    return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
    *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? MOST_THREADS : 0;
    return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
    REQUIRE(value <= MOST_SHARED_BYTES);
    ((Function *)function)->allowed_shared_bytes = value;
    return CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType dtype, cuuint32_t rank, void *address,
                                const cuuint64_t *sizes, const cuuint64_t *stride_bytes, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
                                CUtensorMapFloatOOBfill fill) {
    unsigned item_bytes = dtype == CU_TENSOR_MAP_DATA_TYPE_FLOAT32 ? 4 : 2;
    REQUIRE(rank == 2);
    REQUIRE((uintptr_t)map % 64 == 0);
    REQUIRE((uintptr_t)address % 16 == 0);
    REQUIRE(stride_bytes[0] % 16 == 0 && stride_bytes[0] < 1ull << 40);
    REQUIRE(stride_bytes[0] >= sizes[0] * item_bytes);
    for (int axis = 0; axis < 2; axis++) {
        REQUIRE(sizes[axis] > 0 && sizes[axis] <= 1ull << 32);
        REQUIRE(box[axis] > 0 && box[axis] <= 256);
        REQUIRE(steps[axis] == 1);
    }
    REQUIRE(box[0] * item_bytes % 16 == 0);
    REQUIRE(swizzle == CU_TENSOR_MAP_SWIZZLE_NONE || box[0] * item_bytes <= 16u << swizzle);
    // The driver allows NaN too, but the kernels count on zeros past the edge.
    REQUIRE(fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    memset(map, 0, sizeof(*map));
    *(TensorMap *)map = (TensorMap){(uintptr_t)address, dtype, sizes[0], sizes[1], stride_bytes[0], box[0], box[1]};
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction handle, void **parameters, void **extra) {
    Function *function = (Function *)handle;
    unsigned programs = config->gridDimX * config->gridDimY * config->gridDimZ;
    unsigned threads = config->blockDimX * config->blockDimY * config->blockDimZ;
    REQUIRE(programs > 0);
    REQUIRE(threads > 0 && threads <= MOST_THREADS);
    REQUIRE(config->sharedMemBytes <= function->allowed_shared_bytes);
    launch_callback(function->name, handle, programs, threads, config->sharedMemBytes, parameters);
    return CUDA_SUCCESS;
}
