/* A stand-in for libcuda and libnvcuvid. Every call succeeds, but no pixel is ever decoded or copied.
 * tests/support/gpu.py generates the remaining functions, which only return 0.
 *
 * STUB_NVDEC_FRAMES: if set, NVDEC accepts every format, and each decoder fails after this many frames.
 * STUB_FREE_MEGABYTES: the free GPU memory to report.
 */
#include <stdint.h>
#include <stdlib.h>

#define CUDA_ERROR_OUT_OF_MEMORY 2

/* Copies that were queued on a stream other than the default one, which PyTorch's reads would not wait for. */
int non_default_stream_copy_count;
int copy_count;

static long get_setting(const char *name, long default_value) {
    const char *text = getenv(name);
    return text ? atol(text) : default_value;
}

int cuGetErrorName(int error, const char **name) { *name = "CUDA_ERROR_STUB"; return 0; }
int cuGetErrorString(int error, const char **text) { *text = "stub error"; return 0; }
int cuMemAlloc_v2(void **pointer, size_t size) { *pointer = malloc(size); return 0; }
int cuMemFree_v2(void *pointer) { free(pointer); return 0; }
int cuStreamCreate(void **stream, unsigned flags) { *stream = (void *)16; return 0; }
int cuStreamCreateWithPriority(void **stream, unsigned flags, int priority) { *stream = (void *)16; return 0; }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    const int texture_alignment_attribute = 14;
    *value = attribute == texture_alignment_attribute ? 512 : 0;
    return 0;
}

int cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes) {
    *free_bytes = *total_bytes = (size_t)get_setting("STUB_FREE_MEGABYTES", 8192) << 20;
    return 0;
}

int cuMemcpy2DAsync_v2(const void *parameters, void *stream) {
    copy_count++;
    non_default_stream_copy_count += stream != NULL;
    return 0;
}

struct decoder_capabilities {
    uint32_t inputs[6];
    uint8_t is_supported, engine_count;
    uint16_t output_format_mask;
    uint32_t max_width, max_height, max_macroblock_count;
    uint16_t min_width, min_height;
};

int cuvidGetDecoderCaps(struct decoder_capabilities *capabilities) {
    capabilities->is_supported = getenv("STUB_NVDEC_FRAMES") != NULL;
    capabilities->output_format_mask = 0xffff;
    capabilities->max_width = capabilities->max_height = 8192;
    capabilities->max_macroblock_count = 1 << 20;
    return 0;
}

int cuvidCreateDecoder(long **remaining_frames, const void *parameters) {
    *remaining_frames = malloc(sizeof(long));
    **remaining_frames = get_setting("STUB_NVDEC_FRAMES", 0);
    return 0;
}

int cuvidDestroyDecoder(long *remaining_frames) { free(remaining_frames); return 0; }

int cuvidDecodePicture(long *remaining_frames, const void *parameters) {
    return (*remaining_frames)-- > 0 ? 0 : CUDA_ERROR_OUT_OF_MEMORY;
}

int cuvidMapVideoFrame64(void *decoder, int index, uint64_t *pointer, unsigned *pitch, const void *parameters) {
    *pointer = 1 << 20;
    *pitch = 16384;
    return 0;
}
