/* A connection request that has been passed to on_request. */
#ifndef AL_CM_CONNREQ_H
#define AL_CM_CONNREQ_H

#include <pthread.h>
#include <stdatomic.h>

#include "al/provider/cm_provider.h"
#include "complib/deadline.h"

/* What a listener shares with its pending connection requests, which depend on it. */
struct backlog {
	ibal_obj_t listener;
	struct ibal_task *task; /* deferred when a full backlog gets room */
	unsigned limit;
	int timeout_ms;
	atomic_uint pending;
};

struct connreq {
	struct backlog *backlog;
	struct adapter *adapter;
	const struct cm_provider *provider;
	struct ibal_peer peer;
	struct cm_data data;
	struct ibal_task timer;
	struct deadline deadline;

	/* Held while answering, so that if one answer fails, another thread can still try. */
	pthread_mutex_t lock;
	bool answered;
	struct cm_request native;
};

/*
 * On success the object owns the native request. The object may be destroyed at any moment, or be
 * gone already, so pin *handle before reading **peer. Sets the error text.
 */
int ibal__connreq_create(struct backlog *backlog, ibal_obj_t device,
			 const struct cm_provider *provider, const struct cm_request *native,
			 ibal_obj_t *handle, const struct ibal_peer **peer);

/* Pins and locks a request that is still unanswered. It sets error text. */
int ibal__connreq_claim(ibal_connreq_t handle, struct connreq **request);
/* Unlocks and unpins. If "answered", the native request is gone, and this destroys the object. */
void ibal__connreq_release(struct connreq *request, bool answered);

/* Copies the user's private data, if the adapter can carry it. attr may be NULL. */
int ibal__cm_import_data(const struct ibal_conn_attr *attr, const struct cm_provider *provider,
			 const struct adapter *adapter, enum cm_message message,
			 struct cm_data *data);

#endif
