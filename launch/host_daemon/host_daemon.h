/* One host daemon runs on each host, for all of a job's attempts. It reports the host's resources,
 * starts MPI's daemon, relays messages between the supervisor and the rank wrappers, keeps the
 * snapshots and the spares, and ends the ranks if it is cut off. */
#pragma once

#define AS_HOST_DAEMON "--as-host-daemon"

int host_daemon_main(void);
