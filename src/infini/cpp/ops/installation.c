/* Finds the package and the Python that this library was installed with, from its own path.

   A wheel runs no code as it is installed, so nothing can be written down then. Each `path` has
   room for PATH_MAX bytes. */
#include <Python.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <spawn.h>
#include <sys/socket.h>

#include "internal.h"

#define PYTHON "python" Py_STRINGIFY(PY_MAJOR_VERSION) "." Py_STRINGIFY(PY_MINOR_VERSION)
#ifndef INFINI_PYTHON
#define INFINI_PYTHON "" /* setup.py names the interpreter of an editable installation. */
#endif

enum { CHANNEL = 3, SHARED_FILE = 4 }; /* The descriptors that a child is given. */

static char parent[PATH_MAX];

/* The library's path may be relative, and the program may change its directory later. */
__attribute__((constructor)) static void find_package(void) {
  static const char INSIDE[] = "/infini/cpp/prefix/lib/libinfiniops.so";
  Dl_info info;
  char path[PATH_MAX];
  if (!dladdr((void *)find_package, &info) || !realpath(info.dli_fname, path)) return;
  size_t length = strlen(path), inside = sizeof INSIDE - 1;
  if (length > inside && !strcmp(path + length - inside, INSIDE))
    memcpy(parent, path, length - inside);
}

/* Such as a `site-packages`. It is empty if the prefix has been copied out of the package. */
const char *package_parent(void) { return parent; }

/* Whether `folder` has a file of that name, whose path is then in `path`. */
static bool has(const char *folder, const char *name, char *path) {
  return snprintf(path, PATH_MAX, "%s/%s", folder, name) < PATH_MAX && !access(path, F_OK);
}

/* An installer names the interpreter in the first line of our command. If the path is long or has
   a space, it is in the second line, for a shell to run. */
static bool behind_command(const char *folder, char *path) {
  FILE *script = has(folder, "bin/infini", path) ? fopen(path, "re") : NULL;
  if (!script) return false;
  char text[PATH_MAX];
  text[fread(text, 1, sizeof text - 1, script)] = '\0';
  fclose(script);
  bool is_named = sscanf(text, "#!/bin/sh %*s %*[\"']%[^\"']", path) == 1 ||
                  sscanf(text, "#!/bin/sh %*s %s", path) == 1 || sscanf(text, "#!%s", path) == 1;
  return is_named && strstr(path, "/python") && !access(path, X_OK);
}

static bool find_installer(char *path) {
  if (!*parent) return false;
  if (fnmatch("*/lib*/python3*/*-packages", parent, 0))
    return behind_command(parent, path); /* This is for `pip install --target`. */
  char root[PATH_MAX];
  strcpy(root, parent);
  for (int level = 0; level < 3; level++) *strrchr(root, '/') = '\0';
  /* A venv may have been moved or copied, and its command then names the old place. Elsewhere, as
     in ~/.local or /usr/local, `bin` may hold some other Python than the installer's. */
  return (!has(root, "pyvenv.cfg", path) && behind_command(root, path)) ||
         has(root, "bin/" PYTHON, path);
}

static char **variables;
static const char *named_python;

static void copy_variables(void) {
  const char *name = secure_getenv("INFINI_OPS_PYTHON");
  if (name && *name) named_python = strdup(name);
  size_t count = 0;
  while (environ && environ[count]) count++;
  variables = calloc(count + 1, sizeof *variables);
  for (size_t i = 0; variables && i < count && (variables[i] = strdup(environ[i])); i++) continue;
}

/* This precedes the first request. Importing NumPy changes the environment, and a child may have to
   be started just then. */
void remember_variables(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, copy_variables);
}

/* The result may be a name for the PATH to find. */
void python_executable(char *path) {
  remember_variables();
  const char *chosen = named_python;
  if (!chosen) {
    if (find_installer(path)) return;
    chosen = access(INFINI_PYTHON, X_OK) ? PYTHON : INFINI_PYTHON;
  }
  snprintf(path, PATH_MAX, "%s", chosen);
}

/* Replaces a descriptor, which may have taken the place of a closed standard one. */
int moved_up(int file) {
  if (file < 0 || file > SHARED_FILE) return file;
  int moved = fcntl(file, F_DUPFD_CLOEXEC, SHARED_FILE + 1), error = errno;
  close(file);
  errno = error;
  return moved;
}

/* Runs `code`, and returns a socket that is the child's descriptor 3, or -1 with `errno` set.
   The child has a process group of its own, so that Ctrl-C is the program's alone to handle. */
int python_spawn(const char *executable, const char *flags, const char *code, const char *argument,
                 int shared_file, pid_t *pid) {
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends)) return -1;
  int ours = moved_up(ends[0]), channel = moved_up(ends[1]);
  posix_spawn_file_actions_t actions;
  posix_spawnattr_t attributes;
  posix_spawn_file_actions_init(&actions);
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  const char *arguments[] = {executable, flags, "-c", code, argument, NULL};
  int error = ours < 0 || channel < 0 ? errno : 0;
  if (!error && shared_file >= 0)
    error = posix_spawn_file_actions_adddup2(&actions, shared_file, SHARED_FILE);
  if (!error) error = posix_spawn_file_actions_adddup2(&actions, channel, CHANNEL);
  if (!error)
    error = posix_spawnp(pid, executable, &actions, &attributes, (char **)arguments, variables);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  close(channel);
  if (!error) return ours;
  close(ours);
  errno = error;
  return -1;
}

/* Returns fewer than `count` at the end of the data, or after an error. */
size_t read_fully(int file, void *bytes, size_t count) {
  size_t total = 0;
  for (ssize_t got; total < count; total += got)
    if ((got = TEMP_FAILURE_RETRY(read(file, (char *)bytes + total, count - total))) <= 0) break;
  return total;
}
