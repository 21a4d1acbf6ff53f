#include "kernels/newton_schulz.h"

#include "core/util.h"

/* With s the shorter side, an iteration makes two products of s * s * the longer side terms, and
 * one of s * s * s. Two of the three are symmetric, which halves their work. */
double newton_schulz_cost(size_t rows, size_t columns) {
  double side = (double)min_size(rows, columns);
  return side * side * (3 * (double)max_size(rows, columns) + side);
}

static size_t room_for(size_t bytes) { return round_up(bytes, MATRIX_ALIGNMENT_BYTES); }

/* The scratch has two square matrices, and then X twice in bfloat16 or once in float32. */
static size_t square_bytes(size_t rows, size_t columns) {
  return room_for(min_size(rows, columns) * min_size(rows, columns) * sizeof(float));
}
static size_t narrow_bytes(size_t rows, size_t columns) {
  return room_for(rows * columns * sizeof(uint16_t));
}

size_t newton_schulz_scratch_bytes(size_t rows, size_t columns) {
  return 2 * square_bytes(rows, columns) + 2 * narrow_bytes(rows, columns);
}

typedef struct iteration {
  halay_dtype type;
  void *x, *next_x, *gram, *polynomial;
} iteration;

static iteration lay_out(const matrix_backend *device, const whole_matrix *matrix, void *memory) {
  char *scratch = memory;
  size_t square = square_bytes((size_t)matrix->rows, (size_t)matrix->columns);
  iteration self = {HALAY_F32, matrix->values, scratch + 2 * square, scratch, scratch + square};
  int bits = matrix->settings.bits;
  if (bits == 0 ? device->is_bfloat16_faster : bits == 16 && device->has_bfloat16) {
    self.type = HALAY_BF16;
    self.x = (char *)self.next_x + narrow_bytes((size_t)matrix->rows, (size_t)matrix->columns);
  }
  return self;
}

/* A = X X', P = b A + c A A, and the next X = a X + P X. A tall X takes the transposed formulas,
 * so that A is the smaller of its two Gram matrices. */
static halay_status iterate(matrix_backend *device, const whole_matrix *matrix,
                            const iteration *self, stream_handle stream) {
  bool is_tall = matrix->rows > matrix->columns;
  int side = is_tall ? matrix->columns : matrix->rows;
  const newton_schulz_settings *given = &matrix->settings;
  matrix_product products[] = {{.rows = side,
                                .columns = side,
                                .depth = is_tall ? matrix->rows : matrix->columns,
                                .left = self->x,
                                .right = self->x,
                                .transposes_left = is_tall,
                                .transposes_right = !is_tall,
                                .alpha = 1,
                                .to = self->gram},
                               {.rows = side,
                                .columns = side,
                                .depth = side,
                                .left = self->gram,
                                .right = self->gram,
                                .transposes_right = true,
                                .alpha = given->c,
                                .beta = given->b,
                                .addend = self->gram,
                                .to = self->polynomial},
                               {.rows = matrix->rows,
                                .columns = matrix->columns,
                                .depth = side,
                                .left = is_tall ? self->x : self->polynomial,
                                .right = is_tall ? self->polynomial : self->x,
                                .alpha = 1,
                                .beta = given->a,
                                .addend = self->x,
                                .to = self->next_x}};
  for (size_t i = 0; i < LENGTH(products); i++) {
    products[i].type = self->type;
    products[i].wide_scratch = matrix->values;
    TRY(device->multiply(device, &products[i], stream));
  }
  return HALAY_OK;
}

halay_status newton_schulz_run(matrix_backend *device, const whole_matrix *matrix, void *scratch,
                               stream_handle stream) {
  size_t length = (size_t)matrix->rows * (size_t)matrix->columns;
  iteration self = lay_out(device, matrix, scratch);
  TRY(device->normalize(device, (segment){matrix->values, self.x, length}, self.type,
                        matrix->settings.eps, stream));
  for (int step = 0; step < matrix->settings.steps; step++) {
    TRY(iterate(device, matrix, &self, stream));
    void *earlier = self.x;
    self.x = self.next_x;
    self.next_x = earlier;
  }
  reduce_spec scaling = conversion(self.type, HALAY_F32, matrix->settings.scale);
  return device->convert(device, &scaling, (segment){self.x, matrix->values, length}, stream);
}
