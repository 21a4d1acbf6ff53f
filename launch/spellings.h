/* Brings horovodrun's and mpirun's spellings of flags into the one that cli/flags.h reads. */
#ifndef HALAY_LAUNCH_SPELLINGS_H
#define HALAY_LAUNCH_SPELLINGS_H

#include "cli/flags.h"
#include "launch/words.h"

/* Fills `flags` with argv[0] and then one --name or --name=value for each flag, and `program` with
 * the rest. */
bool respell_arguments(const command *spec, char **argv, words *flags, words *program);

#endif
