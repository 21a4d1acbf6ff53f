/* Each thread takes whole matrices, and calls a single-threaded BLAS. The BLAS's own threads would
 * round differently for each number of them. */
#include "kernels/matrix_backend.h"

#include "core/os/float_mode.h"
#include "core/os/thread_pool.h"
#include "core/util.h"
#include "kernels/cpu/cblas_library.h"
#include "kernels/cpu/reduce.h"
#include "kernels/math/norms.h"
#include "kernels/newton_schulz.h"

#include <stdatomic.h>
#include <stdlib.h>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

/* OpenBLAS has buffers for only so many callers at once. */
enum { MAX_BLAS_CALLERS = 48 };

typedef struct cpu_matrix_backend {
  matrix_backend base;
  cblas_library cblas;
  thread_pool *pool;
} cpu_matrix_backend;

static halay_status convert(matrix_backend *self, const reduce_spec *spec, segment values,
                            stream_handle stream) {
  (void)self;
  (void)stream;
  cpu_convert(spec, &values, 1);
  return HALAY_OK;
}

static void copy_as(halay_dtype from, halay_dtype to, segment values) {
  reduce_spec spec = conversion(from, to, 1);
  cpu_convert(&spec, &values, 1);
}

/* The squares are summed in double, so that no finite matrix overflows them. */
static double sum_squares(const float *values, size_t length) {
  enum { ACCUMULATORS = 16 };
  double sums[ACCUMULATORS] = {0};
  size_t at = 0;
  for (; at + ACCUMULATORS <= length; at += ACCUMULATORS)
    for (size_t i = 0; i < ACCUMULATORS; i++)
      sums[i] += (double)values[at + i] * (double)values[at + i];
  for (; at < length; at++) sums[0] += (double)values[at] * (double)values[at];
  for (size_t i = 1; i < ACCUMULATORS; i++) sums[0] += sums[i];
  return sums[0];
}

static halay_status normalize(matrix_backend *self, segment values, halay_dtype type, double eps,
                              stream_handle stream) {
  float factor = normalizing_factor(sum_squares(values.from, values.length), eps);
  reduce_spec spec = conversion(HALAY_F32, type, factor);
  return convert(self, &spec, values, stream);
}

/* The copy goes in tiles, so that its strided stores stay in cache. */
static void copy_lower_triangle_to_upper(float *square, size_t side) {
  enum { TILE = 16 };
  for (size_t first_row = 0; first_row < side; first_row += TILE)
    for (size_t column = 0; column < min_size(first_row + TILE, side); column++)
      for (size_t row = max_size(first_row, column); row < min_size(first_row + TILE, side); row++)
        square[column * side + row] = square[row * side + column];
}

static int transposition(bool transposes) { return transposes ? CBLAS_TRANS : CBLAS_NO_TRANS; }

static void call_gemm(cblas_gemm *gemm, const matrix_product *p, float *sums) {
  gemm(CBLAS_ROW_MAJOR, transposition(p->transposes_left), transposition(p->transposes_right),
       p->rows, p->columns, p->depth, p->alpha, p->left, left_stride(p), p->right, right_stride(p),
       p->beta, sums, p->columns);
}

static halay_status multiply(matrix_backend *self, const matrix_product *p, stream_handle stream) {
  (void)stream;
  const cblas_library *cblas = &((cpu_matrix_backend *)self)->cblas;
  size_t length = (size_t)p->rows * (size_t)p->columns;
  float *sums = p->type == HALAY_F32 ? p->to : p->wide_scratch;
  if (p->addend) copy_as(p->type, HALAY_F32, (segment){p->addend, sums, length});
  if (p->type == HALAY_BF16) {
    int earlier_threads = cblas->set_bfloat16_threads(1);
    call_gemm(cblas->bfloat16_gemm, p, sums);
    cblas->set_bfloat16_threads(earlier_threads);
    copy_as(HALAY_F32, p->type, (segment){sums, p->to, length});
  } else if (p->left == p->right) {
    cblas->ssyrk(CBLAS_ROW_MAJOR, CBLAS_LOWER, transposition(p->transposes_left), p->rows, p->depth,
                 p->alpha, p->left, left_stride(p), p->beta, sums, p->columns);
    copy_lower_triangle_to_upper(sums, (size_t)p->rows);
  } else {
    call_gemm(cblas->sgemm, p, sums);
  }
  return HALAY_OK;
}

typedef struct matrix_queue {
  matrix_backend *device;
  const whole_matrix *matrices;
  size_t count;
  void *const *scratch;
  atomic_size_t next;
} matrix_queue;

/* Nothing that this back end does for a matrix can fail. */
static void run_thread(void *argument, size_t thread) {
  matrix_queue *queue = argument;
  fenv_t saved_mode = float_mode_reset();
  for (size_t i = thread; i < queue->count; i = atomic_fetch_add(&queue->next, 1))
    (void)newton_schulz_run(queue->device, &queue->matrices[i], queue->scratch[thread], NULL);
  float_mode_restore(&saved_mode);
}

static halay_status orthogonalize(matrix_backend *self, const whole_matrix *matrices, size_t count,
                                  void *const *scratch, stream_handle stream) {
  (void)stream;
  cpu_matrix_backend *cpu = (cpu_matrix_backend *)self;
  size_t threads = min_size(self->threads, count);
  matrix_queue queue = {self, matrices, count, scratch, threads};
  /* The program may use the same OpenBLAS, so its number of threads is put back. */
  int earlier_threads = cpu->cblas.set_threads ? cpu->cblas.get_threads() : 1;
  if (earlier_threads != 1) cpu->cblas.set_threads(1);
  thread_pool_run(cpu->pool, run_thread, &queue, threads);
  if (earlier_threads != 1) cpu->cblas.set_threads(earlier_threads);
  return HALAY_OK;
}

static void destroy(matrix_backend *self) {
  thread_pool_destroy(((cpu_matrix_backend *)self)->pool);
  free(self);
}

/* MKL's bfloat16 is taken as faster only with Intel's AMX. On an AMD EPYC it is slower. */
static bool has_amx_bfloat16(void) {
#if defined(__x86_64__)
  enum { AMX_BF16_BIT = 22 };
  unsigned edx = 0;
  unsigned unused = 0;
  return __get_cpuid_count(7, 0, &unused, &unused, &unused, &edx) && (edx >> AMX_BF16_BIT & 1);
#else
  return false;
#endif
}

halay_status cpu_matrix_backend_create(int threads, matrix_backend **result) {
  cblas_library cblas;
  TRY(cblas_library_load(&cblas));
  cpu_matrix_backend *made = malloc(sizeof *made);
  if (!made) return OUT_OF_MEMORY("the matrix back end");
  bool has_bfloat16 = cblas.bfloat16_gemm != NULL;
  *made = (cpu_matrix_backend){.base = {.threads = min_size((size_t)threads, MAX_BLAS_CALLERS),
                                        .has_bfloat16 = has_bfloat16,
                                        .is_bfloat16_faster = has_bfloat16 && has_amx_bfloat16(),
                                        .orthogonalize = orthogonalize,
                                        .convert = convert,
                                        .destroy = destroy,
                                        .normalize = normalize,
                                        .multiply = multiply},
                               .cblas = cblas};
  halay_status status = thread_pool_create((int)made->base.threads, &made->pool);
  if (status == HALAY_OK)
    *result = &made->base;
  else
    free(made);
  return status;
}
