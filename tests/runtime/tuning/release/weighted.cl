typedef float16 __attribute__((aligned(4))) ckw_unaligned_float16;

// x * 2^n, rounded once, for x near 1 and a whole n within 254 of 0.
static inline __attribute__((always_inline)) float16 ckw_scale_float16(float16 x, float16 n)
{
    return __builtin_ia32_scalefps512_mask(x, n, x, -1, 4);
}

static inline __attribute__((always_inline)) float16 ckw_exp_float16(float16 x)
{
    x = x < -176 ? -176 : x;
    x = x > 90 ? 90 : x;
    const float16 rounder = 12582912.0f;
    const float16 n = (x * 1.44269504f + rounder) - rounder;
    const float16 r = (x - n * 0.69314575f) - n * 1.4286068e-06f;
    float16 p = 0.00138823f * r + 0.008366581f;
    p = p * r + 0.041667204f;
    p = p * r + 0.16666543f;
    p = p * r + 0.49999997f;
    return ckw_scale_float16((p * r + 1) * r + 1, n);
}

__kernel void weighted_map0(
    global const float *restrict x_ptr,
    global const float *restrict WEIGHTS_ptr,
    global float *restrict out_ptr,
    const float rate)
{
    const int id0 = get_global_id(1);
    const int id1 = get_global_id(0);
    if (id0 >= 4 || id1 >= 8) return;
    const int index = id1 * 32;
    const int index_1 = id0 * 256 + index;
    const float16 x = *(global const ckw_unaligned_float16 *)(x_ptr + index_1);
    const int index_2 = index_1 + 16;
    const float16 x_1 = *(global const ckw_unaligned_float16 *)(x_ptr + index_2);
    const float16 WEIGHTS_ = *(global const ckw_unaligned_float16 *)(WEIGHTS_ptr + index);
    const float16 WEIGHTS_1 = *(global const ckw_unaligned_float16 *)(WEIGHTS_ptr + (index + 16));
    const float16 value_0 = ckw_exp_float16(x * WEIGHTS_) * rate;
    *(global ckw_unaligned_float16 *)(out_ptr + index_1) = value_0;
    const float16 value_1 = ckw_exp_float16(x_1 * WEIGHTS_1) * rate;
    *(global ckw_unaligned_float16 *)(out_ptr + index_2) = value_1;
}
