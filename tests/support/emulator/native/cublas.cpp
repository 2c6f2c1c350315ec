// cuBLAS. A handle holds its stream, and every product is one kernel that computes nothing.
// Arguments that are not read are left off the end of a function's parameters.
#include "streams.h"

enum BlasStatus { BLAS_SUCCESS = 0, BLAS_NOT_INITIALIZED = 1, BLAS_EXECUTION_FAILED = 13 };
using BlasHandle = cudaStream_t*;
using Unused = void*;

static BlasStatus launch_product(cudaStream_t stream) {
    cudaError_t failure = cudaLaunchKernel(nullptr, {}, {}, nullptr, 0, stream);
    return failure ? BLAS_EXECUTION_FAILED : BLAS_SUCCESS;
}

// A real handle allocates memory, which a capture forbids.
API BlasStatus cublasCreate_v2(BlasHandle* handle) {
    Lock lock(stream_lock);
    if (check_unsafe_call("cublas_create")) return BLAS_NOT_INITIALIZED;
    *handle = new cudaStream_t{};
    return BLAS_SUCCESS;
}

API BlasStatus cublasSetStream_v2(BlasHandle handle, cudaStream_t stream) {
    *handle = stream;
    return BLAS_SUCCESS;
}

API BlasStatus cublasLtMatmulAlgoGetHeuristic(Unused, Unused, Unused, Unused, Unused, Unused,
                                              Unused, int, Unused, int* found) {
    *found = 1;
    return BLAS_SUCCESS;
}

API BlasStatus cublasLtMatmul(Unused, Unused, Unused, Unused, Unused, Unused, Unused, Unused,
                              Unused, Unused, Unused, Unused, Unused, Unused, size_t,
                              cudaStream_t stream) {
    return launch_product(stream);
}

#define PRODUCT(name) \
    API BlasStatus name(BlasHandle handle) { return launch_product(*handle); }

#define CREATES_DESCRIPTOR(name)             \
    API BlasStatus name(void** descriptor) { \
        *descriptor = descriptor;            \
        return BLAS_SUCCESS;                 \
    }

#define GETS_DEFAULT_MODE(name)                  \
    API BlasStatus name(BlasHandle, int* mode) { \
        *mode = 0;                               \
        return BLAS_SUCCESS;                     \
    }

#define DOES_NOTHING(name) \
    API BlasStatus name() { return BLAS_SUCCESS; }

PRODUCT(cublasDgemm_v2)
PRODUCT(cublasDotEx)
PRODUCT(cublasGemmEx)
PRODUCT(cublasGemmStridedBatchedEx)
PRODUCT(cublasSdot_v2)
PRODUCT(cublasSgemmEx)
PRODUCT(cublasSgemmStridedBatched)
PRODUCT(cublasSgemm_v2)
PRODUCT(cublasSgemv_v2)
CREATES_DESCRIPTOR(cublasLtMatmulDescCreate)
CREATES_DESCRIPTOR(cublasLtMatmulPreferenceCreate)
CREATES_DESCRIPTOR(cublasLtMatrixLayoutCreate)
GETS_DEFAULT_MODE(cublasGetMathMode)
GETS_DEFAULT_MODE(cublasGetPointerMode_v2)
DOES_NOTHING(cublasDestroy_v2)
DOES_NOTHING(cublasSetMathMode)
DOES_NOTHING(cublasSetPointerMode_v2)
DOES_NOTHING(cublasSetWorkspace_v2)
DOES_NOTHING(cublasLtMatmulDescDestroy)
DOES_NOTHING(cublasLtMatmulDescSetAttribute)
DOES_NOTHING(cublasLtMatmulPreferenceDestroy)
DOES_NOTHING(cublasLtMatmulPreferenceSetAttribute)
DOES_NOTHING(cublasLtMatrixLayoutDestroy)
DOES_NOTHING(cublasLtMatrixLayoutSetAttribute)
