/* Writes frames to the socket, and completes the requests that they carry. */
#include "al/provider/soft/iwarp/conn.h"
#include "al/provider/soft/iwarp/tcp.h"

bool ibal__iwarp_write(struct iwarp_conn *conn)
{
	struct iwarp_tx *tx = &conn->tx;
	ssize_t sent = tx->error;

	if (likely(!sent))
		sent = tcp_send(conn->fd, tx->buffer.block + tx->buffer.start,
				iwarp_buffer_count(&tx->buffer));
	if (sent == -EAGAIN)
		return false;
	if (unlikely(sent < 0)) {
		/* The input may still hold data, and a Terminate that gives the reason. */
		tx->error = (int)sent;
	} else {
		conn->stall.tx = 0;
		tx->buffer.start += (size_t)sent;
		if (iwarp_buffer_count(&tx->buffer))
			return false;
		tx->taken = tx->framed;
	}
	iwarp_buffer_return(&tx->buffer, conn->qp->dev);
	return true;
}

void ibal__iwarp_retire(struct iwarp_conn *conn, enum ibv_wc_status status)
{
	struct iwarp_tx *tx = &conn->tx;
	struct soft_qp *qp = conn->qp;
	enum ibv_wr_opcode opcode = soft_send_at(qp, qp->sq.head)->opcode;

	tx->retired[RDMAP_QUEUE_SEND] += iwarp_messages(opcode, RDMAP_QUEUE_SEND);
	tx->retired[RDMAP_QUEUE_REQUEST] += iwarp_messages(opcode, RDMAP_QUEUE_REQUEST);
	/* A response can arrive while the rest of the buffer with its request is still unsent. */
	tx->taken += tx->taken == qp->sq.head;
	ibal__soft_send_complete(qp, status);
}

void ibal__iwarp_retire_taken(struct iwarp_conn *conn)
{
	const struct soft_qp *qp = conn->qp;

	while (qp->sq.head != conn->tx.taken &&
	       !soft_fetches(soft_send_at(qp, qp->sq.head)->opcode))
		ibal__iwarp_retire(conn, IBV_WC_SUCCESS);
}
