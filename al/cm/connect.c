/* The calls that connect, accept and disconnect a QP. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "al/cm/conn.h"
#include "al/cm/connreq.h"
#include "al/verbs/pd.h"

#define DEFAULT_TIMEOUT_MS 20000

static int qp_pin(ibal_qp_t handle, struct qp **qp)
{
	return ibal_pin_as(handle.obj, &ibal__qp_class, (void **)qp);
}

static int apply_attr(struct conn *conn, const struct ibal_conn_attr *attr, enum cm_message message)
{
	conn->cm.timeout_ms = attr && attr->timeout_ms ? attr->timeout_ms : DEFAULT_TIMEOUT_MS;
	return ibal__cm_import_data(attr, conn->provider, conn->cm.adapter, message,
				    &conn->cm.data);
}

static int aim(struct cm_conn *cm, const struct sockaddr *peer, const struct sockaddr *source)
{
	int err = ibal__address_import(peer, "the address to connect to", &cm->peer);

	if (err)
		return err;
	if (ibal__address_is_wildcard(&cm->peer) || !cm_address_port(&cm->peer))
		return ibal_set_error(-EINVAL, "cannot connect to %s: name one host and its port",
				      ibal__address_text(&cm->peer).text);
	if (!source)
		return 0;
	err = ibal__address_import(source, "a connect's source", &cm->local);
	if (!err && cm->local.any.sa_family != cm->peer.any.sa_family)
		return ibal_set_error(-EINVAL, "cannot connect to %s from %s: use one family",
				      ibal__address_text(&cm->peer).text,
				      ibal__address_text(&cm->local).text);
	return err;
}

static int connect_qp(struct qp *qp, const struct sockaddr *peer, const struct ibal_conn_attr *attr)
{
	struct conn *conn;
	int err = ibal__conn_new(qp, &conn);

	if (err)
		return err;
	err = aim(&conn->cm, peer, attr ? attr->source : NULL);
	if (!err)
		err = apply_attr(conn, attr, CM_CONNECT);
	if (!err)
		err = ibal__conn_start(conn, NULL);
	if (err)
		free(conn);
	return err;
}

int ibal_qp_connect(ibal_qp_t qp, const struct sockaddr *peer, const struct ibal_conn_attr *attr)
{
	struct qp *state;
	int err = qp_pin(qp, &state);

	if (err)
		return err;
	err = connect_qp(state, peer, attr);
	ibal_unpin(qp.obj);
	return err;
}

/* object is the QP that would accept the request, or the PD that it would be made on. */
static int check_device(const void *object, const struct adapter *adapter, uint8_t port,
			const struct connreq *request)
{
	const struct cm_request *native = &request->native;
	const char *own = adapter->info.name;
	const struct cm_provider *provider;
	const int err = ibal__cm_provider_for(adapter, &provider);

	if (err)
		return err;
	if (provider == request->provider && port == native->port &&
	    (!native->device[0] || strcmp(native->device, own) == 0))
		return 0;
	return ibal_set_error(
		-EXDEV, "%s is on port %u of %s, but the request arrived on port %u of %s",
		ibal_obj_name(object), port, own, native->port, request->adapter->info.name);
}

static int accept_request(struct qp *qp, struct connreq *request, const struct ibal_conn_attr *attr)
{
	struct conn *conn;
	int err = ibal__conn_new(qp, &conn);

	if (err)
		return err;
	conn->cm.local = ibal__address_of(&request->native.local.any);
	conn->cm.peer = ibal__address_of(&request->native.peer.any);
	err = check_device(qp, conn->cm.adapter, conn->cm.port, request);
	if (!err)
		err = apply_attr(conn, attr, CM_ACCEPT);
	if (!err)
		err = ibal__conn_start(conn, &request->native);
	if (err)
		free(conn);
	return err;
}

int ibal_qp_accept(ibal_qp_t qp, ibal_connreq_t request, const struct ibal_conn_attr *attr)
{
	struct connreq *claimed;
	struct qp *state;
	int err = qp_pin(qp, &state);

	if (err)
		return err;
	err = ibal__connreq_claim(request, &claimed);
	if (!err) {
		err = accept_request(state, claimed, attr);
		ibal__connreq_release(claimed, !err);
	}
	ibal_unpin(qp.obj);
	return err;
}

/*
 * Checks the caller's arguments while the call can still fail. If *port is 0, stores the request's.
 */
static int check_accept(ibal_connreq_t handle, ibal_pd_t pd, const struct ibal_conn_attr *attr,
			uint8_t *port)
{
	struct connreq *request;
	struct cm_data data;
	struct pd *state;
	int err = ibal_pin_as(pd.obj, &ibal__pd_class, (void **)&state);

	if (err)
		return err;
	err = ibal__connreq_claim(handle, &request);
	if (!err) {
		if (!*port)
			*port = request->native.port;
		err = check_device(state, &state->dev->adapter, *port, request);
		if (!err)
			err = ibal__cm_import_data(attr, request->provider, request->adapter,
						   CM_ACCEPT, &data);
		ibal__connreq_release(request, false);
	}
	ibal_unpin(pd.obj);
	return err;
}

/* The last part of ibal_connreq_accept(), which begins once the QP exists. */
struct acceptance {
	ibal_connreq_t request;
	struct qp *qp; /* pinned; NULL if it was destroyed first */
	int err;
};

/* This also runs if the user's prepare function throws. */
static void finish_acceptance(const struct acceptance *acceptance)
{
	const struct qp_end end = { .source = QP_END_FAILURE, .status = acceptance->err };

	if (acceptance->err)
		ibal_destroy(acceptance->request.obj);
	if (!acceptance->qp)
		return;
	if (acceptance->err)
		ibal__qp_end(acceptance->qp, &end);
	ibal_unpin(ibal_obj_handle(acceptance->qp));
}

static void prepare_and_accept(ibal_qp_t qp, ibal_connreq_t request, ibal_prepare_fn *prepare,
			       const struct ibal_conn_attr *attr)
{
	struct acceptance acceptance ON_EXIT(finish_acceptance) = { request, NULL, -ECANCELED };
	struct qp *state;
	int err = qp_pin(qp, &state);

	if (err)
		return;
	acceptance.qp = state;
	if (prepare)
		err = prepare(qp, ibal_obj_context(state));
	if (err < 0) {
		acceptance.err = err;
		return;
	}
	acceptance.err = ibal_qp_accept(qp, request, attr);
	if (acceptance.err)
		ibal_log(state, IBAL_LOG_INFO, "is not accepted: %s", ibal_last_error());
}

int ibal_connreq_accept(ibal_connreq_t request, ibal_pd_t pd, const struct ibal_qp_attr *qp_attr,
			ibal_prepare_fn *prepare, const struct ibal_conn_attr *attr)
{
	struct ibal_qp_attr on_port;
	ibal_qp_t qp;
	int err;

	if (!qp_attr)
		return ibal__fail_null("ibal_connreq_accept", "qp_attr");
	on_port = *qp_attr;
	err = check_accept(request, pd, attr, &on_port.port);
	if (!err)
		err = ibal_qp_create(pd, &on_port, &qp);
	if (!err)
		prepare_and_accept(qp, request, prepare, attr);
	return err;
}

int ibal_qp_disconnect(ibal_qp_t qp)
{
	struct qp *state;
	int err = qp_pin(qp, &state);

	if (err)
		return err;
	ibal__qp_disconnect(state);
	ibal_unpin(qp.obj);
	return 0;
}

static int get_endpoints(struct qp *qp, struct sockaddr_storage *local,
			 struct sockaddr_storage *peer)
{
	struct qp_connection *hooks = ibal__qp_connection(qp);
	union cm_address own;
	struct conn *conn;

	if (!hooks)
		return ibal_set_error(-ENOTCONN, "%s has had no connect or accept",
				      ibal_obj_name(qp));
	conn = container_of(hooks, struct conn, hooks);
	own = ibal__conn_local(conn);
	if (local)
		ibal__address_export(&own, local);
	if (peer)
		ibal__address_export(&conn->cm.peer, peer);
	return 0;
}

int ibal_qp_get_endpoints(ibal_qp_t qp, struct sockaddr_storage *local,
			  struct sockaddr_storage *peer)
{
	struct qp *state;
	int err = qp_pin(qp, &state);

	if (err)
		return err;
	err = get_endpoints(state, local, peer);
	ibal_unpin(qp.obj);
	return err;
}
