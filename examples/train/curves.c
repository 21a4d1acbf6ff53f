#include "examples/train/curves.h"

#include "cli/errors.h"

#include <errno.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

const char *const metric_names[] = {"train_loss", "train_accuracy",  "test_loss",   "test_accuracy",
                                    "lr",         "compute_seconds", "step_seconds"};

static void write_csv(FILE *file, const epoch_record *epochs, size_t count) {
  fputs("epoch", file);
  for (int which = 0; which < METRICS; which++) fprintf(file, ",%s", metric_names[which]);
  for (size_t i = 0; i < count; i++) {
    fprintf(file, "\n%zu", i + 1);
    for (int which = 0; which < METRICS; which++) fprintf(file, ",%.6g", epochs[i].values[which]);
  }
  fputc('\n', file);
}

enum { PANEL_WIDTH = 440, PANEL_HEIGHT = 320, LEFT = 60, RIGHT = 420, TOP = 40, BOTTOM = 270 };

/* An axis runs from `low` over `ticks` intervals of length `tick`. */
typedef struct axis {
  double low, tick;
  int ticks;
} axis;

static axis fit_axis(double low, double high, double least_tick) {
  double rough = fmax((high - low) / 6, least_tick);
  double power = pow(10, floor(log10(rough)));
  double tick = power * (rough <= power ? 1 : rough <= 2 * power ? 2 : rough <= 5 * power ? 5 : 10);
  low = floor(low / tick) * tick;
  return (axis){low, tick, (int)fmax(ceil((high - low) / tick), 1)};
}

static double place(axis along, double value, double start, double end) {
  return start + (end - start) * (value - along.low) / (along.tick * along.ticks);
}

static void draw_axes(FILE *file, const char *title, axis x, axis y) {
  fprintf(file, "<text x='%d' y='24' font-size='15'>%s</text>\n", LEFT, title);
  fprintf(file, "<text x='%d' y='%d' text-anchor='middle'>epoch</text>\n", (LEFT + RIGHT) / 2,
          BOTTOM + 38);
  for (int i = 0; i <= x.ticks; i++)
    fprintf(file, "<text x='%.1f' y='%d' text-anchor='middle'>%g</text>\n",
            place(x, x.low + i * x.tick, LEFT, RIGHT), BOTTOM + 18, x.low + i * x.tick);
  for (int i = 0; i <= y.ticks; i++) {
    double height = place(y, y.low + i * y.tick, BOTTOM, TOP);
    fprintf(file, "<path d='M%d %.1fH%d' stroke='#ddd'/>", LEFT, height, RIGHT);
    fprintf(file, "<text x='%d' y='%.1f' text-anchor='end'>%g</text>\n", LEFT - 8, height + 4,
            y.low + i * y.tick);
  }
}

static void draw_panel(FILE *file, const char *title, const metric series[2],
                       const epoch_record *epochs, size_t count) {
  static const char *const colours[] = {"#1f6fb5", "#d9631e"};
  double low = count ? INFINITY : 0;
  double high = count ? -INFINITY : 1;
  for (size_t i = 0; i < 2 * count; i++) {
    low = fmin(low, epochs[i / 2].values[series[i % 2]]);
    high = fmax(high, epochs[i / 2].values[series[i % 2]]);
  }
  axis x = fit_axis(0, (double)count, 1);
  axis y = fit_axis(low, high, 0.001);
  draw_axes(file, title, x, y);
  for (int line = 0; line < 2; line++) {
    fprintf(file, "<text x='%d' y='24' fill='%s'>%s</text>\n", RIGHT - 70 + 45 * line,
            colours[line], line == 0 ? "train" : "test");
    fprintf(file, "<path fill='none' stroke='%s' stroke-width='2' d='", colours[line]);
    for (size_t i = 0; i < count; i++)
      fprintf(file, "%c%.1f %.1f", i == 0 ? 'M' : 'L', place(x, (double)i + 1, LEFT, RIGHT),
              place(y, epochs[i].values[series[line]], BOTTOM, TOP));
    fputs("'/>\n", file);
    if (count > 0)
      fprintf(file, "<circle r='3.5' fill='%s' cx='%.1f' cy='%.1f'/>\n", colours[line],
              place(x, (double)count, LEFT, RIGHT),
              place(y, epochs[count - 1].values[series[line]], BOTTOM, TOP));
  }
}

static void write_svg(FILE *file, const epoch_record *epochs, size_t count) {
  fprintf(file,
          "<svg xmlns='http://www.w3.org/2000/svg' width='%d' height='%d' font-family='sans-serif' "
          "font-size='12'>\n<rect width='100%%' height='100%%' fill='white'/>\n",
          2 * PANEL_WIDTH, PANEL_HEIGHT);
  draw_panel(file, "Loss", (metric[]){TRAIN_LOSS, TEST_LOSS}, epochs, count);
  fprintf(file, "<g transform='translate(%d)'>\n", PANEL_WIDTH);
  draw_panel(file, "Accuracy", (metric[]){TRAIN_ACCURACY, TEST_ACCURACY}, epochs, count);
  fputs("</g>\n</svg>\n", file);
}

static bool write_file(const char *path, const char *ending,
                       void (*write)(FILE *, const epoch_record *, size_t),
                       const epoch_record *epochs, size_t count) {
  char name[PATH_MAX];
  if (snprintf(name, sizeof name, "%s.%s", path, ending) >= (int)sizeof name)
    return fail("the path given to --curves is too long");
  FILE *file = fopen(name, "w");
  if (file) {
    write(file, epochs, count);
    bool is_written = !ferror(file);
    if (fclose(file) == 0 && is_written) return true;
  }
  return fail("cannot write %s: %s; choose another place with --curves", name, strerror(errno));
}

bool curves_write(const char *path, const epoch_record *epochs, size_t count) {
  return write_file(path, "csv", write_csv, epochs, count) &&
         write_file(path, "svg", write_svg, epochs, count);
}
