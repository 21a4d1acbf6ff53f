#include "tests/support/muon_model.h"

#include "tests/support/check.h"

/* Adds alpha * a * b to `to`, where `a` is square. */
static void add_product(double *to, double alpha, const double *a, const double *b, size_t rows,
                        size_t columns) {
  for (size_t i = 0; i < rows; i++)
    for (size_t k = 0; k < rows; k++)
      for (size_t j = 0; j < columns; j++)
        to[i * columns + j] += alpha * a[i * rows + k] * b[k * columns + j];
}

/* The polynomial is the same whichever side is shorter, so a tall matrix is not transposed. */
static void iterate(double *x, size_t rows, size_t columns) {
  size_t length = rows * columns;
  double *gram = zeros(rows * rows, sizeof *gram);
  double *once = zeros(length, sizeof *once);
  for (size_t i = 0; i < rows * rows; i++)
    for (size_t k = 0; k < columns; k++)
      gram[i] += x[i / rows * columns + k] * x[i % rows * columns + k];
  add_product(once, 1, gram, x, rows, columns);
  for (size_t i = 0; i < length; i++) x[i] = 3.4445 * x[i] - 4.775 * once[i];
  add_product(x, 2.0315, gram, once, rows, columns);
  free(gram);
  free(once);
}

void muon_model_update(size_t rows, size_t columns, double lr, const double *grad, double *momentum,
                       double *weights) {
  size_t length = rows * columns;
  double *x = zeros(length, sizeof *x);
  double squares = 0;
  for (size_t i = 0; i < length; i++) {
    momentum[i] = 0.95 * momentum[i] + 0.05 * grad[i];
    x[i] = 0.95 * momentum[i] + 0.05 * grad[i];
    squares += x[i] * x[i];
  }
  for (size_t i = 0; i < length; i++) x[i] /= fmax(sqrt(squares), 1e-7);
  for (int step = 0; step < 5; step++) iterate(x, rows, columns);
  double factor = sqrt(fmax(1, (double)rows / (double)columns));
  for (size_t i = 0; i < length; i++) weights[i] = (1 - lr * 0.1) * weights[i] - lr * factor * x[i];
  free(x);
}
