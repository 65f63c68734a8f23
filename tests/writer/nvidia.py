"""Two ways to try the nvidia path without a GPU: assemble its PTX, and run it with the instructions emulated."""

import dataclasses
import os
import re

import ckw
from tests.gpu_compilers import compilers

MISSING = bool(compilers.missing("nvidia")) and not os.environ.get("CI")


def target(capability, wgmma=False):
    return ckw.Target(
        ("nvidia", "gpu", "portable"), max_items=1024, local_bytes=200 * 1024, nvidia=capability, wgmma=wgmma
    )


def assemble(kernel, folder):
    """Returns the PTX that ptxas has accepted."""
    return "".join(each.assembly for each in compilers.nvidia(kernel, folder, f"sm_{kernel.target.nvidia}").values())


# Each instruction as the PTX manual describes it, with registers passed between work-items through local memory.
EMULATION = """
#define ME ((int)(get_local_id(0) + get_local_size(0) * get_local_id(1)))
#define HELPER static __attribute__((always_inline))
#define LANE (ME % 32)
#define SYNC barrier(CLK_LOCAL_MEM_FENCE)
HELPER float half_of(uint word, int which)
{
    ushort bits = word >> 16 * which;
    return vload_half(0, (const half *)&bits);
}

HELPER void emulate_shuffle(local uint (*all)[8], uint *value, int lane)
{
    all[ME][0] = *value; SYNC;
    *value = all[ME - LANE + lane][0]; SYNC;
}
HELPER void emulate_load_matrices(local uint (*all)[8], uint4 *words, local const ushort *row, bool turned)
{
    for (int i = 0; i < 4; i++) all[ME][i] = row[2 * i] | row[2 * i + 1] << 16;
    SYNC;
    uint got[4];
    for (int block = 0; block < 4; block++) {
        local uint (*lines)[8] = all + ME - LANE + 8 * block;
        int shift = LANE / 4 % 2 * 16;
        uint low = lines[LANE % 4 * 2][LANE / 8] >> shift, high = lines[LANE % 4 * 2 + 1][LANE / 8] >> shift;
        got[block] = turned ? (low & 0xffff) | high << 16 : lines[LANE / 4][LANE % 4];
    }
    *words = vload4(0, got); SYNC;
}
HELPER void emulate_mma(local uint (*all)[8], float4 *sums, uint4 a, uint2 b)
{
    vstore4(a, 0, all[ME]); vstore2(b, 2, all[ME]); SYNC;
    for (int i = 0; i < 4; i++) for (int k = 0; k < 16; k++) {
        int row = LANE / 4 + i / 2 * 8, column = LANE % 4 * 2 + i % 2, holder = ME - LANE + k % 8 / 2;
        ((float *)sums)[i] += half_of(all[holder + row % 8 * 4][row / 8 + k / 8 * 2], k % 2)
                            * half_of(all[holder + column * 4][4 + k / 8], k % 2);
    }
    SYNC;
}
HELPER float swizzled(local const ushort *first, int row, int k, bool turned)
{
    return half_of(first[turned ? row / 64 * 4096 + k * 64 + (row % 64 ^ k % 8 * 8) : row * 64 + (k ^ row % 8 * 8)], 0);
}
HELPER void emulate_wgmma(float16 *sums, int part, local const ushort *a, local const ushort *b, bool m, bool n)
{
    for (int i = 0; i < 16; i++) for (int k = 0; k < 64; k++) {
        int row = ME % 128 / 32 * 16 + LANE / 4 + i / 2 % 2 * 8, column = (part * 4 + i / 4) * 8 + LANE % 4 * 2 + i % 2;
        ((float *)sums)[i] += swizzled(a, row, k, m) * swizzled(b, column, k, n);
    }
}
#define ckw_shuffle_uint(value, lane, members) emulate_shuffle(registers, value, lane)
#define ckw_load_matrices_uint4(words, row) emulate_load_matrices(registers, words, row, false)
#define ckw_load_matrices_turned_uint4(words, row) emulate_load_matrices(registers, words, row, true)
#define ckw_mma_float4(sums, a, b) emulate_mma(registers, sums, a, b)
#define WGMMA(m, n, s0, s1, a, b) emulate_wgmma(s0, 0, a, b, m, n); emulate_wgmma(s1, 1, a, b, m, n)
#define ckw_wgmma_kk_float64(s0, s1, a, b) WGMMA(false, false, s0, s1, a, b)
#define ckw_wgmma_kn_float64(s0, s1, a, b) WGMMA(false, true, s0, s1, a, b)
#define ckw_wgmma_mk_float64(s0, s1, a, b) WGMMA(true, false, s0, s1, a, b)
#define ckw_wgmma_mn_float64(s0, s1, a, b) WGMMA(true, true, s0, s1, a, b)
#define ckw_wait_products_uchar()
#define ckw_wait_products_uchar2()
#define ckw_settle_float16(sums)
#define ckw_aligned_copy_async_ushort8(to, from, n) for (int i = 0; i < 8; i++) (to)[i] = i < (n) ? (from)[i] : 0
#define ckw_commit_copies_uchar()
#define ckw_wait_copies_uchar()
#define ckw_wait_copies_uchar2()
#define ckw_wait_copies_uchar3()
"""


def emulated(kernel):
    helpers = re.findall(r"^static inline .*?^}\n", kernel.source, re.DOTALL | re.MULTILINE)
    source = kernel.source
    for helper in helpers:
        source = source.replace(helper, "") if "__asm__" in helper else source
    source = re.sub(r".*fence\.proxy.*", "", source)
    source = EMULATION + re.sub(r"(?s)(__kernel void.*?{\n)", r"\1    local uint registers[256][8];\n", source)
    return dataclasses.replace(kernel, source=source, target=ckw.Target(("gpu", "portable")), features=frozenset())
