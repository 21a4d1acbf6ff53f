#include "launch/host_daemon/snapshot_store.h"

#include "cli/errors.h"
#include "launch/common/channel.h"
#include "launch/common/local_socket.h"
#include "launch/common/process.h"
#include "launch/common/strings.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

static const char *link_path(const snapshot_store *self, const char *snapshot, const char *name) {
  static char path[PATH_MAX];
  snprintf(path, sizeof path, "%s/%s/%s", self->folder, snapshot, name);
  return path;
}

static stored_file *find(const snapshot_store *self, const char *snapshot, const char *name) {
  for (stored_file *one = self->files; one < self->files + self->count; one++)
    if (strcmp(one->snapshot, snapshot) == 0 && strcmp(one->name, name) == 0) return one;
  return NULL;
}

bool store_create_file(snapshot_store *self, int part, const char *path) {
  stored_file file = {.part = part == OWN_PART ? self->own_part : part};
  if (sscanf(path, "%47[0-9a-z-]/%63[0-9a-z.-]", file.snapshot, file.name) != 2)
    return fail("'%.200s' is not the name of a snapshot's file", path);
  if (find(self, file.snapshot, file.name)) return true;
  stored_file *place = find(self, "", file.name);
  file.fd = place ? place->fd : memfd_create("halay-snapshot", MFD_CLOEXEC);
  if (file.fd < 0) return fail("cannot keep a snapshot: %s", strerror(errno));
  if (!place) {
    self->files = reallocate(self->files, (self->count + 1) * sizeof *self->files);
    place = &self->files[self->count++];
  }
  *place = file;
  char target[48];
  snprintf(target, sizeof target, "/proc/%d/fd/%d", getpid(), file.fd);
  mkdir(link_path(self, file.snapshot, ""), 0700);
  return symlink(target, link_path(self, file.snapshot, file.name)) == 0 ||
         fail("cannot keep a snapshot in %s: %s", self->folder, strerror(errno));
}

static void remove_link(const snapshot_store *self, stored_file *file) {
  if (!*file->snapshot) return;
  unlink(link_path(self, file->snapshot, file->name));
  rmdir(link_path(self, file->snapshot, ""));
  *file->snapshot = '\0';
}

static void close_unused_files(snapshot_store *self) {
  for (size_t i = self->count; i-- > 0;) {
    if (*self->files[i].snapshot) continue;
    close(self->files[i].fd);
    self->files[i] = self->files[--self->count];
  }
}

void store_recycle(snapshot_store *self, const char *snapshot) {
  close_unused_files(self);
  for (stored_file *one = self->files; one < self->files + self->count; one++)
    if (strcmp(one->snapshot, snapshot) == 0) remove_link(self, one);
}

void store_drop_all_but(snapshot_store *self, const char *snapshot) {
  for (stored_file *one = self->files; one < self->files + self->count; one++)
    if (strcmp(one->snapshot, snapshot) != 0) remove_link(self, one);
  close_unused_files(self);
}

void store_set_restart_request(const snapshot_store *self, bool is_requested) {
  const char *path = link_path(self, ".", RESTART_REQUEST_FILE);
  if (is_requested)
    close(creat(path, 0600));
  else
    unlink(path);
}

static bool copy_file(const stored_file *file, const char *folder) {
  char *path = format_string("%s/%s", folder, file->name);
  int copy = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
  free(path);
  if (copy < 0) return false;
  ssize_t sent = 1;
  for (off_t at = 0; sent > 0;) sent = sendfile(copy, file->fd, &at, INT_MAX);
  bool is_whole = sent == 0 && fsync(copy) == 0;
  return close(copy) == 0 && is_whole;
}

/* Checkpoints' names sort by age, and only an incomplete or damaged one has a dot. */
static bool has_as_new(DIR *folder, const char *name) {
  for (const struct dirent *one = readdir(folder); one; one = readdir(folder))
    if (strncmp(one->d_name, name, strcspn(name, "0123456789")) == 0 && !strchr(one->d_name, '.') &&
        strverscmp(one->d_name, name) >= 0)
      return true;
  return false;
}

/* `report` gets what to tell the user. The process ends afterwards, so nothing is freed. */
static bool save(const snapshot_store *self, const char *snapshot, const char **report) {
  char noted[PATH_MAX] = "";
  const stored_file *note = find(self, snapshot, CHECKPOINT_PATH_FILE);
  bool has_folder = note && pread(note->fd, noted, sizeof noted - 1, 0) > 0;
  const char *path =
      has_folder ? noted : format_string("%s/halay-snapshot-%s", get_current_dir_name(), snapshot);
  const char *name = strrchr(path, '/') + 1;
  DIR *parent = opendir(format_string("%.*s", (int)(name - path), path));
  if (parent && has_folder && has_as_new(parent, name)) return true;
  char *temporary = format_string("%s.incomplete", path);
  bool ok = parent && (mkdir(temporary, has_folder ? 0777 : 0700) == 0 || errno == EEXIST);
  for (const stored_file *one = self->files; ok && one < self->files + self->count; one++)
    if (one != note && strcmp(one->snapshot, snapshot) == 0) ok = copy_file(one, temporary);
  ok = ok && fsync(open(temporary, O_RDONLY | O_CLOEXEC)) == 0 && rename(temporary, path) == 0 &&
       fsync(dirfd(parent)) == 0;
  *report = !ok ? format_string("cannot save the snapshot as %s: %s", path, strerror(errno))
            : has_folder
                ? format_string("saved the snapshot as %s", path)
                : format_string("saved the snapshot; to go on from it, give -x " SNAPSHOT_ENV "=%s",
                                path);
  return ok;
}

pid_t store_start_save(const snapshot_store *self, const char *snapshot) {
  pid_t child = process_fork();
  if (child != 0) return child;
  const char *report = "";
  bool is_saved = save(self, snapshot, &report);
  int connection = local_socket_connect(HOST_DAEMON_SOCKET_ENV);
  channel daemon = {.read_fd = connection, .write_fd = connection};
  channel_send(&daemon, MSG_SAVE_ENDED, is_saved, report);
  _exit(channel_write(&daemon) ? EXIT_SUCCESS : EXIT_FAILURE);
}
