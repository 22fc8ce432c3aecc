// cuBLAS, cuBLASLt, cuDNN and NVML: computing calls are one launch, the rest do nothing.
// Trailing arguments that are not needed are left undeclared, which the C ABI allows.
#include <cstring>

#include "sim.h"

namespace sim {

struct Library {
  CUstream stream = nullptr;
};
// Read-only, so a real library routine that is handed one faults instead of corrupting state.
static const char descriptor = 0;

static int launch_on(CUstream stream) {
  constexpr int kExecutionFailed = 13;
  return bind_primary_context() || cuLaunchKernel(nullptr, 1, 1, 1, 1, 1, 1, 0, stream, nullptr, nullptr)
             ? kExecutionFailed
             : 0;
}

#define IGNORE(name) \
  API int name() { return 0; }
#define COMPUTE(name) \
  API int name(Library* handle) { return launch_on(handle->stream); }
#define DESCRIPTOR(create, destroy)  \
  API int create(const void** out) { \
    *out = &descriptor;              \
    return 0;                        \
  }                                  \
  IGNORE(destroy)
#define HANDLE(create, destroy, set_stream)         \
  API int create(Library** out) {                   \
    *out = new Library;                             \
    return 0;                                       \
  }                                                 \
  API int destroy(Library* handle) {                \
    delete handle;                                  \
    return 0;                                       \
  }                                                 \
  API int set_stream(Library* handle, CUstream s) { \
    handle->stream = s;                             \
    return 0;                                       \
  }
#define EACH_TYPE(name)  \
  COMPUTE(cublasS##name) \
  COMPUTE(cublasD##name) \
  COMPUTE(cublasC##name) \
  COMPUTE(cublasZ##name)
using Any = void*;

HANDLE(cublasCreate_v2, cublasDestroy_v2, cublasSetStream_v2)
IGNORE(cublasSetMathMode)
IGNORE(cublasSetPointerMode_v2)
IGNORE(cublasSetWorkspace_v2)
IGNORE(cublasSetSmCountTarget)
API int cublasGetMathMode(Any, int* mode) { return *mode = 0; }
API int cublasGetPointerMode_v2(Any, int* mode) { return *mode = 0; }
EACH_TYPE(gemm_v2)
EACH_TYPE(gemv_v2)
EACH_TYPE(gemmStridedBatched)
EACH_TYPE(trsm_v2)
EACH_TYPE(trsmBatched)
COMPUTE(cublasGemmEx)
COMPUTE(cublasSgemmEx)
COMPUTE(cublasGemmStridedBatchedEx)
COMPUTE(cublasSdot_v2)
COMPUTE(cublasDdot_v2)
COMPUTE(cublasDotEx)

DESCRIPTOR(cublasLtCreate, cublasLtDestroy)
DESCRIPTOR(cublasLtMatmulDescCreate, cublasLtMatmulDescDestroy)
DESCRIPTOR(cublasLtMatmulPreferenceCreate, cublasLtMatmulPreferenceDestroy)
DESCRIPTOR(cublasLtMatrixLayoutCreate, cublasLtMatrixLayoutDestroy)
IGNORE(cublasLtMatmulDescSetAttribute)
IGNORE(cublasLtMatmulPreferenceSetAttribute)
IGNORE(cublasLtMatrixLayoutSetAttribute)
API int cublasLtMatmulAlgoGetHeuristic(Any, Any, Any, Any, Any, Any, Any, int, void* result, int* found) {
  constexpr size_t kResultSize = 96;
  memset(result, 0, kResultSize);
  *found = 1;
  return 0;
}
API int cublasLtMatmul(Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, size_t,
                       CUstream s) {
  return launch_on(s);
}

HANDLE(cudnnCreate, cudnnDestroy, cudnnSetStream)
DESCRIPTOR(cudnnCreateTensorDescriptor, cudnnDestroyTensorDescriptor)
DESCRIPTOR(cudnnCreateActivationDescriptor, cudnnDestroyActivationDescriptor)
IGNORE(cudnnSetTensorNdDescriptor)
IGNORE(cudnnSetActivationDescriptor)
IGNORE(cudnnBackendSetAttribute)
IGNORE(cudnnBackendFinalize)
IGNORE(cudnnBackendDestroyDescriptor)
COMPUTE(cudnnBackendExecute)
COMPUTE(cudnnBatchNormalizationForwardInference)
COMPUTE(cudnnBatchNormalizationForwardTrainingEx)
COMPUTE(cudnnBatchNormalizationBackwardEx)
API int cudnnGetStream(Library* handle, CUstream* s) {
  *s = handle->stream;
  return 0;
}
API int cudnnBackendCreateDescriptor(int, const void** out) {
  *out = &descriptor;
  return 0;
}
API int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(Any, int, int, Any, Any, Any, Any, Any,
                                                                 size_t* n) {
  return *n = 0;
}
API int cudnnGetBatchNormalizationBackwardExWorkspaceSize(Any, int, int, Any, Any, Any, Any, Any, Any, Any,
                                                          size_t* n) {
  return *n = 0;
}
API int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(Any, int, int, Any, Any, size_t* n) {
  return *n = 0;
}

// Unmodelled features are refused at their first call, before the real cuDNN sees a stand-in
// handle.
constexpr int kCudnnNotSupported = 3000;
#define REFUSE(name)           \
  API int name() {             \
    simgpu_unsupported(#name); \
    return kCudnnNotSupported; \
  }
REFUSE(cudnnCreateRNNDescriptor)
REFUSE(cudnnCreateDropoutDescriptor)
REFUSE(cudnnDropoutGetStatesSize)
REFUSE(cudnnCreateFilterDescriptor)
REFUSE(cudnnCreatePoolingDescriptor)
REFUSE(cudnnCreateCTCLossDescriptor)
REFUSE(cudnnCreateSpatialTransformerDescriptor)

// Every convolution has one engine, with no notes or knobs and a fixed workspace.
API int cudnnBackendGetAttribute(Any, int attribute, int type, int64_t wanted, int64_t* found, void* values) {
  constexpr int kTypeInt64 = 3, kHeuristicResults = 202, kConfigWorkspace = 304, kPlanWorkspace = 402;
  bool workspace = attribute == kConfigWorkspace || attribute == kPlanWorkspace;
  if (found) *found = attribute == kHeuristicResults || type == kTypeInt64;
  if (type == kTypeInt64 && wanted && values)
    *static_cast<int64_t*>(values) = workspace ? config().cudnn_workspace : 0;
  return 0;
}

constexpr int kNvmlNotSupported = 3;
IGNORE(nvmlInit)
IGNORE(nvmlInit_v2)
IGNORE(nvmlShutdown)
API int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = config().devices;
  return 0;
}
API int nvmlSystemGetCudaDriverVersion_v2(int* version) { return cuDriverGetVersion(version); }
API int nvmlDeviceGetHandleByPciBusId_v2(const char*, const void** device) {
  *device = &descriptor;
  return 0;
}
API int nvmlDeviceGetComputeRunningProcesses(Any, unsigned* count) { return *count = 0; }
API int nvmlDeviceGetGpuFabricInfoV(Any, unsigned* info) {
  memset(info + 1, 0, 28);
  return 0;
}
API int nvmlDeviceGetNvLinkRemoteDeviceType() { return kNvmlNotSupported; }
API int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return kNvmlNotSupported; }

}  // namespace sim
