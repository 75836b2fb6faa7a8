#ifndef COMPLIB_THREAD_H
#define COMPLIB_THREAD_H

#include <pthread.h>
#include <signal.h>

/* Starts a thread with every signal blocked, so that signals go to the application's threads. */
static inline int thread_start(pthread_t *thread, void *(*fn)(void *arg), void *arg)
{
	sigset_t all, before;
	int err;

	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	err = pthread_create(thread, NULL, fn, arg);
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	return -err;
}

#endif
