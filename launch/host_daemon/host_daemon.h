/* One host daemon runs on each host. It reports the host's resources, starts MPI's daemon, relays
 * messages between the supervisor and the rank wrappers, and ends the ranks if it is cut off.
 */
#pragma once

#define AS_HOST_DAEMON "--as-host-daemon"

int host_daemon_main(void);
