/* The sketch of each row: signed sums over the last dimension, and a few statistics. */
#include <math.h>
#include <string.h>

#include "kernel.h"

enum { NORM = ROW_SUMS, LEAST, GREATEST, NANS, LEFT_OUT };

typedef struct {
    const Passes *passes;
    Kind kind;
    size_t width, column;
    double squares;
    float *row;
    float wide[TILE] ALIGNED, kept[TILE], masks[TILE];
    char left_out[TILE];
} Rows;

static void add_sums(float *restrict row, const float *restrict x, size_t n, size_t column) {
    const float *signs = tables.column_signs + column % ROW_PERIOD;
    float sums[ROW_SUMS] = {0};
    size_t i = 0;
    for (; i + ROW_SUMS <= n; i += ROW_SUMS)
        for (size_t k = 0; k < ROW_SUMS; k++) sums[k] += x[i + k] * signs[i + k];
    for (; i < n; i++) sums[i % ROW_SUMS] += x[i] * signs[i];
    for (size_t k = 0; k < ROW_SUMS; k++) row[(column + k) % ROW_SUMS] += sums[k];
}

/* Takes up to a tile of elements that lie in one row. */
static void add_part(Rows *r, const float *x, size_t n) {
    float *row = r->row;
    if (!r->column) {
        memset(row, 0, ROW_FIELDS * sizeof *row);
        row[LEAST] = INFINITY, row[GREATEST] = -INFINITY, r->squares = 0;
    }
    Moments m = r->passes->moments(x, n, NULL);
    if (isnan(m.squares) || m.min <= MASK_BELOW || m.max >= MASK_ABOVE) {
        Census census = r->passes->separate(x, n, r->kept, r->masks, r->left_out);
        row[NANS] += (float)census.nan;
        row[LEFT_OUT] += (float)((int64_t)n - census.covered);
        x = r->kept;
        m = r->passes->moments(x, n, NULL);
    }
    add_sums(row, x, n, r->column);
    row[LEAST] = MIN(row[LEAST], m.min), row[GREATEST] = MAX(row[GREATEST], m.max);
    r->squares += m.squares;
    if ((r->column += n) < r->width) return;
    row[NORM] = (float)sqrt(r->squares);
    r->row += ROW_FIELDS, r->column = 0;
}

static void add_elements(void *state, const char *data, size_t count) {
    Rows *r = state;
    while (count) {
        size_t n = MIN(MIN(count, TILE), r->width - r->column);
        if (r->kind != F32) r->passes->widen(data, n, r->kind, r->wide);
        add_part(r, r->kind == F32 ? (const float *)data : r->wide, n);
        data += n * kind_width(r->kind), count -= n;
    }
}

int sketch_rows(const Passes *passes, Layout *layout, Kind kind, size_t width, float *out) {
    Rows rows;
    rows.passes = passes, rows.kind = kind, rows.row = out;
    rows.width = width, rows.column = 0;
    return walk(passes, layout, add_elements, &rows);
}
