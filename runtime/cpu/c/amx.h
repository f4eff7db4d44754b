/* Products in AMX's eight registers of 16 rows by 64 bytes: four hold sums, and two hold pairs of each operand. */
#ifndef AMX_START
#define AMX_START(shapes) __asm__ volatile("ldtilecfg %0" ::"m"(*(shapes)))
#define AMX_STOP() __asm__ volatile("tilerelease" ::)
#define AMX_ZERO(n) __asm__ volatile("tilezero %%tmm" #n ::)
#define AMX_LOAD(n, m) __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #n ::"r"((m).at), "r"(4 * (m).row) : "memory")
#define AMX_STORE(n, m) __asm__ volatile("tilestored %%tmm" #n ", (%0,%1,1)" ::"r"((m).at), "r"(4 * (m).row) : "memory")
#define AMX_ADD_PRODUCT(sum, a, b) __asm__ volatile("tdpbf16ps %%tmm" #b ", %%tmm" #a ", %%tmm" #sum ::)
#endif

static const struct {
    uint8_t palette, reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} AMX_SHAPES = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};

#define EACH_SUM(action, m) action(0, m); action(1, from(m, 0, 16)); action(2, from(m, 16, 0)); action(3, from(m, 16, 16))

static void multiply_in_amx(Matrix c, Matrix a, float *panels, int64_t rows, int64_t columns, int64_t pairs, int adding) {
    float edge[32 * 32] __attribute__((aligned(LINE))) = {0};
    for (int64_t i = 0; i < rows; i += 32)
        for (int64_t j = 0; j < columns; j += 32) {
            const int64_t height = least(32, rows - i), width = least(32, columns - j), is_whole = height + width == 64;
            const Matrix place = from(c, i, j), out = is_whole ? place : (Matrix){edge, 32, 1}, b = {panels + j * pairs, 32, 1};
            if (adding && !is_whole) copy(out, place, height, width, 1);
            if (adding) { EACH_SUM(AMX_LOAD, out); }
            else { AMX_ZERO(0); AMX_ZERO(1); AMX_ZERO(2); AMX_ZERO(3); }
            for (int64_t p = 0; p < pairs; p += 16) {
                AMX_LOAD(4, from(a, i, p)); AMX_LOAD(6, from(b, p, 0)); AMX_ADD_PRODUCT(0, 4, 6);
                AMX_LOAD(7, from(b, p, 16)); AMX_ADD_PRODUCT(1, 4, 7);
                AMX_LOAD(5, from(a, i + 16, p)); AMX_ADD_PRODUCT(2, 5, 6); AMX_ADD_PRODUCT(3, 5, 7);
            }
            EACH_SUM(AMX_STORE, out);
            if (!is_whole) copy(place, out, height, width, 1);
        }
}
