#pragma once

/* Times a whole step beside its baselines. `argv` starts at "step". */
void step_benchmark(int argc, char **argv);
