#include "launch/doctor/network.h"

#include "cli/errors.h"
#include "cli/stopwatch.h"

#include <math.h>
#include <stdlib.h>

/* Each host is paired with this many successors on a ring, which covers all pairs up to 7 hosts. */
enum { NEIGHBOURS = 3 };
enum { LATENCY_ROUNDS = 40, BANDWIDTH_ROUNDS = 3, FIRST_BYTES = 1 << 18, MAX_BYTES = 1 << 26 };
static const double min_transfer_seconds = 0.05;

typedef struct speed {
  double latency_us, gbps;
} speed;

typedef struct host_pair {
  int hosts[2];
  speed measured;
} host_pair;

typedef struct rank_pair {
  halay_context *context;
  halay_process_set *set;
  char *buffer;
} rank_pair;

/* This allreduce also serves as the pair's barrier. */
static double allreduce_max(const rank_pair *self, double value) {
  halay_op op = {HALAY_OP_DEFAULTS,       .name = "ping",   .process_set = self->set,
                 .dtype = HALAY_F64,      .output = &value, .reduction = HALAY_MAX,
                 .shape = (int64_t[]){1}, .ndim = 1};
  check(halay_run(self->context, &op, 1));
  return value;
}

/* The best time counts, since a busy core can only make a round slower. */
static double measure_latency(const rank_pair *self) {
  double best = INFINITY;
  stopwatch watch = stopwatch_start();
  for (int round = 0; round < LATENCY_ROUNDS; round++) {
    allreduce_max(self, 0);
    best = fmin(best, stopwatch_lap(&watch));
  }
  return 1e6 * allreduce_max(self, best);
}

static double time_transfer(const rank_pair *self, int sender, int64_t bytes) {
  halay_op op = {HALAY_OP_DEFAULTS,
                 .kind = HALAY_BROADCAST,
                 .name = "payload",
                 .dtype = HALAY_U8,
                 .process_set = self->set,
                 .output = self->buffer,
                 .shape = &bytes,
                 .ndim = 1,
                 .root = sender};
  allreduce_max(self, 0);
  stopwatch watch = stopwatch_start();
  check(halay_run(self->context, &op, 1));
  return allreduce_max(self, stopwatch_lap(&watch));
}

static double measure_bandwidth(const rank_pair *self, int sender) {
  int64_t bytes = FIRST_BYTES;
  double best = 0;
  for (int timed_rounds = 0; timed_rounds < BANDWIDTH_ROUNDS;) {
    double seconds = time_transfer(self, sender, bytes);
    /* A short transfer may fit in a burst that the link cannot keep up. */
    if (seconds < min_transfer_seconds && bytes < MAX_BYTES) {
      bytes *= 4;
      best = timed_rounds = 0;
    } else {
      best = fmax(best, 8e-9 * (double)bytes / seconds);
      timed_rounds++;
    }
  }
  return best;
}

/* All ranks call this function, so that only one pair is measured at a time. */
static speed measure_pair(halay_context *context, const int ranks[2]) {
  rank_pair pair = {.context = context};
  double found[2] = {0};
  check(halay_process_set_add(context, ranks, 2, &pair.set));
  if (halay_process_set_rank(pair.set) >= 0) {
    pair.buffer = allocate(MAX_BYTES, 1);
    found[0] = measure_latency(&pair);
    found[1] = measure_bandwidth(&pair, ranks[0]);
    found[1] = fmin(found[1], measure_bandwidth(&pair, ranks[1]));
    free(pair.buffer);
  }
  check(halay_allreduce(context, "speed", found, 2, HALAY_F64, HALAY_MAX));
  check(halay_process_set_remove(pair.set));
  return (speed){found[0], found[1]};
}

static speed best_of_host(const host_pair *pairs, int count, int host) {
  speed best = {INFINITY, 0};
  for (const host_pair *pair = pairs; pair < pairs + count; pair++)
    if (pair->hosts[0] == host || pair->hosts[1] == host)
      best = (speed){fmin(best.latency_us, pair->measured.latency_us),
                     fmax(best.gbps, pair->measured.gbps)};
  return best;
}

static int ascending(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Returns the median over each host's best link. A slow host slows all its own links, but not the
 * best link of any other host. */
static speed median_speed(const host_pair *pairs, int count, int hosts) {
  double *latencies = allocate(2 * (size_t)hosts, sizeof *latencies);
  double *rates = latencies + hosts;
  for (int host = 0; host < hosts; host++) {
    speed best = best_of_host(pairs, count, host);
    latencies[host] = best.latency_us;
    rates[host] = best.gbps;
  }
  qsort(latencies, (size_t)hosts, sizeof *latencies, ascending);
  qsort(rates, (size_t)hosts, sizeof *rates, ascending);
  speed median = {latencies[(hosts - 1) / 2], rates[hosts / 2]};
  free(latencies);
  return median;
}

static bool is_slow(speed pair, speed median) {
  return pair.gbps < median.gbps / 2 || pair.latency_us > 3 * median.latency_us + 100;
}

static void report(const host_pair *pairs, int count, const local_root *local_roots, int hosts,
                   strlist *warnings) {
  speed median = median_speed(pairs, count, hosts);
  printf("\n%12s  %10s  between\n", "latency, us", "Gbit/s");
  for (const host_pair *pair = pairs; pair < pairs + count; pair++) {
    const char *from = local_roots[pair->hosts[0]].host;
    const char *to = local_roots[pair->hosts[1]].host;
    bool is_marked = is_slow(pair->measured, median);
    printf("%12.1f  %10.3f  %s and %s%s\n", pair->measured.latency_us, pair->measured.gbps, from,
           to, is_marked ? WARNING_MARK "slow" : "");
    if (is_marked && !is_slow(best_of_host(pairs, count, pair->hosts[0]), median) &&
        !is_slow(best_of_host(pairs, count, pair->hosts[1]), median))
      strlist_add(warnings, "the link between %s and %s is slow", from, to);
  }
  for (int host = 0; host < hosts; host++) {
    speed best = best_of_host(pairs, count, host);
    if (is_slow(best, median))
      strlist_add(warnings, "%s is slow: at best %.3f Gbit/s and %.0f us, against %.3f and %.0f",
                  local_roots[host].host, best.gbps, best.latency_us, median.gbps,
                  median.latency_us);
  }
}

void measure_network(halay_context *context, const local_root *local_roots, int hosts,
                     strlist *warnings) {
  host_pair *pairs = allocate((size_t)hosts * NEIGHBOURS, sizeof *pairs);
  int count = 0;
  for (int from = 0; from < hosts; from++)
    for (int to = from + 1; to < hosts; to++) {
      if (to - from > NEIGHBOURS && hosts - (to - from) > NEIGHBOURS) continue;
      speed found = measure_pair(context, (int[]){local_roots[from].rank, local_roots[to].rank});
      pairs[count++] = (host_pair){{from, to}, found};
    }
  if (halay_rank(context) == 0) report(pairs, count, local_roots, hosts, warnings);
  free(pairs);
}
