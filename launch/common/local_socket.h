/* Unix sockets between one user's processes. Their names are abstract, so they leave no file. */
#pragma once

enum { NAME_BYTES = 32 };

void make_unique_name(char name[NAME_BYTES]);

/* Chooses a unique name. The listener and the connections that it accepts are non-blocking. */
int local_socket_listen(char name[NAME_BYTES]);
/* Returns -1 if no connection is pending, or if the peer is another user. */
int local_socket_accept(int listener);
/* Returns -1 unless this user listens under that name. */
int local_socket_try_connect(const char *name);
/* Connects to the socket that the environment variable names, or else ends the program. */
int local_socket_connect(const char *variable);
