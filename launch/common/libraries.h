/* The versions of what the library loads at run time, or "none". */
#ifndef HALAY_LAUNCH_COMMON_LIBRARIES_H
#define HALAY_LAUNCH_COMMON_LIBRARIES_H

const char *cuda_driver_version(void);
const char *nccl_version(void);

#endif
