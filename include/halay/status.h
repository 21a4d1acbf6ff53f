/* Status codes, error text and the version. */
#ifndef HALAY_STATUS_H
#define HALAY_STATUS_H

#include <stddef.h>

#define HALAY_VERSION "0.2.0"

#ifdef __cplusplus
#define HALAY_API extern "C" __attribute__((visibility("default")))
#else
#define HALAY_API __attribute__((visibility("default")))
#endif

/* After TIMEOUT, TRANSPORT, DEVICE or CANCELLED the context is broken. Exit with a failure status,
 * so that the launcher ends the job. After any other error the context stays usable. */
typedef enum halay_status {
  HALAY_OK = 0,
  HALAY_ERROR_ARGUMENT = 1,    /* a null pointer, a bad value or an unknown name */
  HALAY_ERROR_ORDER = 2,       /* the call is not allowed yet, or no longer */
  HALAY_ERROR_UNSUPPORTED = 3, /* this build or this machine cannot do it */
  HALAY_ERROR_RESOURCE = 4,    /* out of memory of any kind, or of threads */
  HALAY_ERROR_MISMATCH = 5,    /* the ranks disagree; nothing was changed */
  HALAY_ERROR_TIMEOUT = 6,     /* another rank did not answer in time */
  HALAY_ERROR_TRANSPORT = 7,   /* MPI or NCCL reported a fault */
  HALAY_ERROR_CALLBACK = 8,    /* for a caller's own callbacks to return */
  HALAY_ERROR_DEVICE = 9,      /* CUDA reported a fault */
  HALAY_ERROR_NOT_FINITE = 10, /* a step found NaN or infinity that no loss scale could skip */
  HALAY_ERROR_FILE = 11,       /* a file is unreadable, unwritable, damaged or for another model */
  HALAY_ERROR_CANCELLED = 12   /* some rank's should_cancel returned true */
} halay_status;

/* The message of this thread's latest error. It is valid until the thread's next error. */
HALAY_API const char *halay_last_error(void);

/* Sets the text of halay_last_error() and returns `status`. For use in callbacks. */
HALAY_API __attribute__((format(printf, 2, 3))) halay_status halay_fail(halay_status status,
                                                                        const char *format, ...);

/* Makes text safe to print, as Halay does with its own messages: control characters and bytes that
 * are not UTF-8 become \n, \x1b and so on. Escaping the result again does not change it. As with
 * snprintf, `size` includes the final 0, and the result is the untruncated length. */
HALAY_API size_t halay_escape(const char *text, char *escaped, size_t size);

/* The version of the library that is loaded, in the form of HALAY_VERSION. */
HALAY_API const char *halay_version(void);

#endif
