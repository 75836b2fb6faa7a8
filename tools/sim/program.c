/* Whether the dynamic loader will preload into a program. If not, it says nothing itself. */
#include <fcntl.h>
#include <limits.h>
#include <link.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "tools/sim/launcher.h"

/* The kernel's limits for scripts. */
#define FIRST_LINE_MAX 256
#define INTERPRETERS_MAX 5

/* The linker's name for this program's own header. */
extern const ElfW(Ehdr) __ehdr_start;

/* As execvp() searches. */
static bool find(const char *name, char path[PATH_MAX])
{
	const char *folders = getenv("PATH");
	struct stat status;

	if (strchr(name, '/'))
		return snprintf(path, PATH_MAX, "%s", name) < PATH_MAX;
	for (const char *next = folders ? folders : "/bin:/usr/bin";; next++) {
		const int length = (int)strcspn(next, ":");

		snprintf(path, PATH_MAX, "%.*s%s%s", length, next, length ? "/" : "", name);
		if (!access(path, X_OK) && !stat(path, &status) && S_ISREG(status.st_mode))
			return true;
		next += length;
		if (!*next)
			return false;
	}
}

static const char *elf_obstacle(int fd)
{
	ElfW(Ehdr) header;
	ElfW(Phdr) segment;

	if (pread(fd, &header, sizeof(header), 0) != sizeof(header) ||
	    memcmp(header.e_ident, ELFMAG, SELFMAG) != 0)
		return NULL;
	if (header.e_ident[EI_CLASS] != __ehdr_start.e_ident[EI_CLASS] ||
	    header.e_machine != __ehdr_start.e_machine)
		return "it is built for another architecture";
	for (size_t i = 0; i < header.e_phnum; i++) {
		const off_t at = (off_t)(header.e_phoff + i * sizeof(segment));

		if (pread(fd, &segment, sizeof(segment), at) != sizeof(segment) ||
		    segment.p_type == PT_INTERP)
			return NULL;
	}
	return "it is statically linked (link it dynamically)";
}

static const char *privilege_obstacle(const char *path)
{
	struct stat status;

	if (!stat(path, &status) && S_ISREG(status.st_mode) &&
	    (status.st_mode & (S_ISUID | S_ISGID)))
		return "it is setuid or setgid (run a copy without those bits)";
	if (getxattr(path, "security.capability", NULL, 0) > 0)
		return "it has file capabilities (run a copy without them)";
	return NULL;
}

/* If the file is a script, replaces the path with that of its interpreter. */
static bool follow_script(int fd, char path[PATH_MAX])
{
	char line[FIRST_LINE_MAX + 1] = "";
	const char *name = line + 2;

	if (pread(fd, line, FIRST_LINE_MAX, 0) < 2 || memcmp(line, "#!", 2) != 0)
		return false;
	name += strspn(name, " \t");
	snprintf(path, PATH_MAX, "%.*s", (int)strcspn(name, " \t\n"), name);
	return true;
}

const char *program_obstacle(const char *name)
{
	const char *obstacle = NULL;
	char path[PATH_MAX];
	bool script = true;

	if (!find(name, path))
		return NULL;
	for (int i = 0; script && i < INTERPRETERS_MAX; i++) {
		const int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);

		if (fd < 0)
			return privilege_obstacle(path);
		script = follow_script(fd, path);
		obstacle = elf_obstacle(fd);
		close(fd);
	}
	return obstacle ? obstacle : privilege_obstacle(path);
}
