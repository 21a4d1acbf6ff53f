/* Sockets between one user's processes on one host. They have no file, so nothing is left behind.
 */
#ifndef HALAY_LAUNCH_COMMON_LOCAL_SOCKET_H
#define HALAY_LAUNCH_COMMON_LOCAL_SOCKET_H

enum { NAME_BYTES = 32 };

/* A name that no other job has. */
void make_unique_name(char name[NAME_BYTES]);

/* Makes up the name. Neither this socket nor those accepted from it block. */
int local_socket_listen(char name[NAME_BYTES]);
/* -1 if nobody waits, or if it is another user. */
int local_socket_accept(int listener);
/* To the socket that the environment variable names. Ends the program if it cannot. */
int local_socket_connect(const char *variable);

#endif
