/*
 * Direct I/O on a block device, from threads that take turns on two processors.
 *
 *	disk fill DEVICE SEED	writes a pattern to the first MiB
 *	disk check DEVICE SEED	reads it back
 *	disk load DEVICE SEED	writes and checks the second MiB until SIGTERM; prints a line once
 *busy
 *
 * It exits with 1 for wrong data, and with 3 for an I/O error.
 */
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MIB (1 << 20)
#define THREADS 4
#define SHARE (MIB / THREADS)
#define IO_ERROR 3

/* The first two fit in a capsule, and the last takes two commands. */
static const size_t sizes[THREADS] = { 512, 4096, 20480, 160 << 10 };
static _Alignas(4096) uint64_t buffers[THREADS][SHARE / sizeof(uint64_t)];
static const char *mode;
static uint64_t seed;
static int fd;
static atomic_bool stopping;
static atomic_uint busy;

static uint64_t word_at(off_t offset, size_t index, uint64_t round)
{
	return ((uint64_t)offset + 8 * index + (round << 24) + (seed << 48)) * 0x9e3779b97f4a7c15;
}

static void write_piece(uint64_t *words, size_t size, off_t offset, uint64_t round)
{
	for (size_t i = 0; i < size / 8; i++)
		words[i] = word_at(offset, i, round);
	if (pwrite(fd, words, size, offset) != (ssize_t)size)
		_exit(IO_ERROR);
}

static void check_piece(uint64_t *words, size_t size, off_t offset, uint64_t round)
{
	memset(words, 0, size);
	if (pread(fd, words, size, offset) != (ssize_t)size)
		_exit(IO_ERROR);
	for (size_t i = 0; i < size / 8; i++) {
		if (words[i] != word_at(offset, i, round)) {
			fprintf(stderr, "wrong data at byte %zu\n", (size_t)offset + 8 * i);
			_exit(EXIT_FAILURE);
		}
	}
}

/* The last round begins after the signal, and so shows that I/O still works. */
static void load(uint64_t *words, size_t size, off_t offset)
{
	bool last = false;

	for (uint64_t round = 0; !last; round++) {
		last = stopping;
		write_piece(words, size, offset, round);
		check_piece(words, size, offset, round);
		if (!round && ++busy == THREADS)
			dprintf(STDOUT_FILENO, "busy\n");
	}
}

static void *work(void *arg)
{
	const size_t *size = arg, index = (size_t)(size - sizes);
	const off_t offset = (off_t)index * SHARE;
	cpu_set_t cpus;

	CPU_ZERO(&cpus);
	CPU_SET(index % 2, &cpus);
	sched_setaffinity(0, sizeof(cpus), &cpus);
	if (!strcmp(mode, "fill"))
		write_piece(buffers[index], *size, offset, 0);
	else if (!strcmp(mode, "check"))
		check_piece(buffers[index], *size, offset, 0);
	else
		load(buffers[index], *size, MIB + offset);
	return NULL;
}

static void stop(int number)
{
	(void)number;
	stopping = true;
}

int main(int argc, char **argv)
{
	pthread_t threads[THREADS];

	fd = argc == 4 ? open(argv[2], O_RDWR | O_DIRECT) : -1;
	if (fd < 0) {
		perror("disk fill|check|load DEVICE SEED");
		return 2;
	}
	mode = argv[1];
	seed = strtoull(argv[3], NULL, 10);
	signal(SIGTERM, stop);
	for (size_t i = 0; i < THREADS; i++) {
		if (pthread_create(&threads[i], NULL, work, (void *)&sizes[i]))
			return 2;
	}
	for (size_t i = 0; i < THREADS; i++)
		pthread_join(threads[i], NULL);
	return EXIT_SUCCESS;
}
