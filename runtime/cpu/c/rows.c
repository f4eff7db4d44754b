/* embedding; or add_rows with ADDING, or put_rows with PUTTING. The elements are of type REAL.
   Indices outside this slice touch nothing. A row is so many runs, and each run has a pass over the indices. */
enum { TABLE, INDICES, ROWS, INDEX_AT, ROW_AT, AHEAD = 8, LINE = 64 / sizeof(REAL) };

typedef struct {
    int64_t lines, count, index_step, row_step; /* the indices, as lines whose starts are listed */
    int64_t runs, width, first, held, table_row, table_run, table_column, run, column;
} Lookup;

SW_INLINE void move(REAL *table, const int64_t *indices, REAL *rows, const Lookup s, const int64_t width, const int is_dense) {
    const int64_t table_column = is_dense ? 1 : s.table_column, column = is_dense ? 1 : s.column;
    for (int64_t i = 0; i < s.count; i++) {
        const uint64_t found = (uint64_t)indices[i * s.index_step] - s.first;
        REAL *restrict row = rows + i * s.row_step;
        if (is_dense && width > 1 && i + AHEAD < s.count) {
            const uint64_t later = (uint64_t)indices[(i + AHEAD) * s.index_step] - s.first;
            for (int64_t j = 0; j < width && j < 4 * LINE && later < (uint64_t)s.held; j += LINE)
                __builtin_prefetch(table + later * s.table_row + j);
        }
        if (found < (uint64_t)s.held) {
            REAL *restrict entry = table + found * s.table_row;
            for (int64_t j = 0; j < width; j++)
                if (ADDING) entry[j * table_column] += row[j * column];
                else if (PUTTING) entry[j * table_column] = row[j * column];
                else row[j * column] = entry[j * table_column];
        } else if (!ADDING && !PUTTING) {
            for (int64_t j = 0; j < width; j++) row[j * column] = 0;
        }
    }
}

void KERNEL(void *const *arrays, const Lookup *shape) {
    const Lookup s = *shape;
    const int64_t *index_at = arrays[INDEX_AT], *row_at = arrays[ROW_AT];
    /* Where a row's elements lie apart, a few columns at a time use each cache line before it is lost. */
    const int64_t is_dense = s.table_column == 1 && s.column == 1, together = is_dense ? s.width : 8;
    for (int64_t run = 0; run < s.runs; run++)
        for (int64_t start = 0; start < s.width; start += together)
            for (int64_t line = 0; line < s.lines; line++) {
                REAL *table = (REAL *)arrays[TABLE] + run * s.table_run + start * s.table_column;
                REAL *rows = (REAL *)arrays[ROWS] + row_at[line] + run * s.run + start * s.column;
                const int64_t *indices = (const int64_t *)arrays[INDICES] + index_at[line];
                if (s.width == 1) move(table, indices, rows, s, 1, 1);
                else if (is_dense) move(table, indices, rows, s, s.width, 1);
                else move(table, indices, rows, s, start + together < s.width ? together : s.width - start, 0);
            }
}
