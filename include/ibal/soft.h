/*
 * Fault injection on the soft device, to test a program's error paths.
 *
 * A quirk is a permanent behaviour of some real device. Words after the device's name select
 * quirks, so an unchanged program can get them through IBAL_DEVICE: "soft:siw",
 * "soft:doubled,no-resize,seed=7", "soft:rxe,-async-flush". A fault is a single failure, which the
 * calls below inject.
 *
 * The same seed and the same calls in the same order give the same misbehaviour. A handle of any
 * other device gives -EOPNOTSUPP. Include this header outside extern "C".
 */
#ifndef IBAL_SOFT_H
#define IBAL_SOFT_H

#include <ibal/verbs.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Each has a word: IBAL_SOFT_NO_RESIZE is "no-resize". ibal_soft_get_word() says what it does. */
enum ibal_soft_quirk {
	IBAL_SOFT_ERASED = 1 << 0,
	IBAL_SOFT_DOUBLED = 1 << 1,
	IBAL_SOFT_DROPPED = 1 << 2,
	IBAL_SOFT_REORDERED = 1 << 3,
	IBAL_SOFT_JUNK = 1 << 4,
	IBAL_SOFT_ASYNC_FLUSH = 1 << 5,
	IBAL_SOFT_QUIET_FLUSH = 1 << 6,
	IBAL_SOFT_DESTROY_FLUSH = 1 << 7,
	IBAL_SOFT_DEAD_POSTS = 1 << 8,
	IBAL_SOFT_STUCK_RECVS = 1 << 9,
	IBAL_SOFT_NO_LAST_WQE = 1 << 10,
	IBAL_SOFT_LATE_LAST_WQE = 1 << 11,
	IBAL_SOFT_REPEATED_LAST_WQE = 1 << 12,
	IBAL_SOFT_LOST_SRQ_BUFFER = 1 << 13,
	IBAL_SOFT_NEGATIVE_ERRNO = 1 << 14,
	IBAL_SOFT_SILENT_REFUSAL = 1 << 15,
	IBAL_SOFT_QUEUED_REFUSAL = 1 << 16,
	IBAL_SOFT_LAZY_SLOTS = 1 << 17,
	IBAL_SOFT_ROUNDED = 1 << 18,
	IBAL_SOFT_NO_RESIZE = 1 << 19,
	IBAL_SOFT_REUSED_QPN = 1 << 20,
	IBAL_SOFT_REUSED_KEYS = 1 << 21,
	IBAL_SOFT_FEW_OPCODES = 1 << 22,
	IBAL_SOFT_EARLY_SUCCESS = 1 << 23,
	IBAL_SOFT_NO_RNR = 1 << 24,
	IBAL_SOFT_RXE_STATUS = 1 << 25,
	IBAL_SOFT_SIW_STATUS = 1 << 26,
	IBAL_SOFT_EIO_UNPLUG = 1 << 27,
	IBAL_SOFT_SILENT_UNPLUG = 1 << 28,
};

enum ibal_soft_word_kind {
	IBAL_SOFT_WORD_QUIRK,
	IBAL_SOFT_WORD_PROFILE, /* several quirks: mlx5, rxe or siw */
	IBAL_SOFT_WORD_SETTING, /* followed by "=" and a number, such as seed */
};

struct ibal_soft_word {
	const char *name;
	enum ibal_soft_word_kind kind;
	unsigned quirks; /* enum ibal_soft_quirk */
	const char *help;
};

/* The words that a name may have, from index 0. NULL follows the last. */
const struct ibal_soft_word *ibal_soft_get_word(unsigned index);

struct ibal_soft_info {
	unsigned quirks; /* enum ibal_soft_quirk */
	unsigned unit;
	uint64_t seed;
	uint64_t faults; /* calls and requests that have been made to fail */
};
IBAL_MUST_CHECK int ibal_soft_get_info(ibal_dev_t dev, struct ibal_soft_info *info);

/* The kinds of call that the library makes to a device. */
enum ibal_soft_call {
	IBAL_SOFT_CREATE,    /* of a PD, CQ, SRQ, QP, AH or membership */
	IBAL_SOFT_REGISTER,  /* of an MR */
	IBAL_SOFT_MODIFY,    /* of a QP: creating one makes one such call, and linking two */
	IBAL_SOFT_POST_SEND, /* each request counts, so a chain can be refused midway */
	IBAL_SOFT_POST_RECV, /* likewise, to a QP or an SRQ */
	IBAL_SOFT_POLL,	     /* a poll that finds completions; they are lost */
	IBAL_SOFT_DESTROY,   /* of any of those or an MR, which then keeps working */
};

#define IBAL_SOFT_FOREVER UINT32_MAX

/*
 * Makes "times" consecutive calls of that kind fail with error, a -errno, starting with the nth
 * from now (1: the next). It replaces any earlier setting for that kind, so times = 0 cancels.
 */
int ibal_soft_fail(ibal_dev_t dev, enum ibal_soft_call call, uint32_t nth, uint32_t times,
		   int error);

/*
 * Fails one in so many calls, except polls, and as many requests, chosen by the seed; 0 stops it.
 * The word "faults=N" does so from the start.
 */
int ibal_soft_fail_randomly(ibal_dev_t dev, uint32_t one_in);

/* The nth send or receive to finish from now gets a bad status. It ends the QP, except for a UC or
 * UD send. */
int ibal_soft_fail_send(ibal_qp_t qp, uint32_t nth, enum ibv_wc_status status);
int ibal_soft_fail_recv(ibal_qp_t qp, uint32_t nth, enum ibv_wc_status status);

/* The device keeps working, but polls do not see new completions until the CQ is released. */
int ibal_soft_hold_cq(ibal_cq_t cq);
/* Makes the hidden completions visible, and returns how many there were. */
int ibal_soft_release_cq(ibal_cq_t cq);

/*
 * Raises an asynchronous event on the device, CQ, SRQ or QP that such an event is about.
 * IBV_EVENT_QP_FATAL, _QP_REQ_ERR and _QP_ACCESS_ERR also put the QP in the error state.
 */
int ibal_soft_raise(ibal_obj_t obj, enum ibv_event_type type);

/* Breaks a QP's link or connection, and both ends learn of it. */
int ibal_soft_cut(ibal_qp_t qp);

#define IBAL_SOFT_MAX_UNIT 255

/*
 * Removes the device. Opens that share "unit=N" are one adapter: all of them are lost, and opening
 * it gives -ENODEV until it is replugged. An open without a unit is an adapter of its own.
 */
int ibal_soft_unplug(ibal_dev_t dev);
/* Lets a unit be opened again, and tells ibal_dev_watch(). Devices that were lost stay lost. */
int ibal_soft_replug(unsigned unit);

#ifdef __cplusplus
}
#endif

#endif
