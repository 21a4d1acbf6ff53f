/* Brings horovodrun's and mpirun's spellings of flags into the one that cli/flags.h reads. */
#ifndef HALAY_LAUNCH_OPTIONS_HOROVOD_FLAGS_H
#define HALAY_LAUNCH_OPTIONS_HOROVOD_FLAGS_H

#include "cli/flags.h"
#include "launch/common/strings.h"

/* Fills `flags` with argv[0] and then one --name or --name=value for each flag, and `program` with
 * the rest. */
bool normalize_arguments(const command *spec, char **argv, strlist *flags, strlist *program);

#endif
