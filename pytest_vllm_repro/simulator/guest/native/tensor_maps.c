/* The rules for a tensor map, as cuda.h states them. No kernel reads the map, so it stays empty. */
#include "simulator.h"

/* The data types by their number. The last three hold packed values of 4, 4 and 6 bits. */
static const int BITS[] = {8, 16, 32, 32, 64, 64, 16, 32, 64, 16, 32, 32, 32, 4, 8, 8};
enum { FIRST_FLOAT = 6, FIRST_PACKED = 13, FIRST_PADDED = 14 };

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *extents, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
    if (card.major < 9) return CUDA_ERROR_NOT_SUPPORTED;
    if ((size_t)type >= sizeof BITS / sizeof *BITS || rank < (interleave ? 3 : 1) || rank > 5) return CUDA_ERROR_INVALID_VALUE;
    int is_padded = (int)type >= FIRST_PADDED, is_wide = interleave == CU_TENSOR_MAP_INTERLEAVE_32B;
    uint64_t alignment = is_padded || is_wide ? 32 : 16, row_bits = (uint64_t)box[0] * BITS[type];
    int is_wrong = (uint64_t)address % alignment || (is_wide && swizzle != CU_TENSOR_MAP_SWIZZLE_32B);
    is_wrong |= is_padded ? extents[0] % 128 || box[0] != 128 : (int)type == FIRST_PACKED && extents[0] % 2;
    is_wrong |= fill && ((int)type < FIRST_FLOAT || (int)type >= FIRST_PACKED);
    is_wrong |= !interleave && (row_bits % 128 || (swizzle && row_bits > 128u << (swizzle < 3 ? swizzle : 3)));
    for (cuuint32_t axis = 0; axis < rank; axis++) {
        is_wrong |= !extents[axis] || extents[axis] > 1ull << 32 || !box[axis] || box[axis] > 256;
        is_wrong |= (axis || interleave) && (!steps[axis] || steps[axis] > 8);
        is_wrong |= axis && (strides[axis - 1] % alignment || strides[axis - 1] >> 40);
    }
    memset(map, 0, sizeof *map);
    return is_wrong ? CUDA_ERROR_INVALID_VALUE : 0;
}
