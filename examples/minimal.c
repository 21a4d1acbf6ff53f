/* Each rank pulls one weight toward its rank plus one, so together they find the mean. */
#include <halay/halay.h>
#include <stdio.h>
#include <stdlib.h>

static void check(halay_status status) {
  if (status == HALAY_OK) return;
  fprintf(stderr, "%s\n", halay_last_error());
  exit(1);
}

int main(void) {
  halay_context *context;
  halay_optimizer *optimizer;
  halay_param *param;
  check(halay_init(NULL, &context));
  check(halay_optimizer_create(context, "adamw", NULL, &optimizer));
  check(halay_optimizer_set(optimizer, "lr", 0.05));
  check(halay_optimizer_set(optimizer, "weight_decay", 0));
  check(halay_optimizer_add(optimizer, "w", HALAY_F32, (int64_t[]){1}, 1, &param));
  check(halay_optimizer_commit(optimizer));

  float *weight = halay_param_data(param);
  float *grad = halay_param_grad(param);
  weight[0] = 5;
  check(halay_optimizer_broadcast(optimizer, 0));
  for (int step = 0; step < 1000; step++) {
    grad[0] = weight[0] - (float)(halay_rank(context) + 1); /* your backward pass */
    check(halay_step(optimizer, NULL));
  }
  if (halay_rank(context) == 0) printf("w = %.2f\n", weight[0]);
  check(halay_shutdown(context));
}
