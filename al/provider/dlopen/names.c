#include "al/provider/dlopen/names.h"

#include "complib/util.h"

#define WC(name) [IBV_WC_##name] = #name
#define EVENT(name) [IBV_EVENT_##name] = #name
#define PORT(name) [IBV_PORT_##name] = #name

static const char *pick(const char *const *names, size_t count, unsigned value)
{
	return value < count ? names[value] : "unknown";
}

const char *ibal__wc_status_name(enum ibv_wc_status status)
{
	static const char *const names[] = {
		WC(SUCCESS),
		WC(LOC_LEN_ERR),
		WC(LOC_QP_OP_ERR),
		WC(LOC_EEC_OP_ERR),
		WC(LOC_PROT_ERR),
		WC(WR_FLUSH_ERR),
		WC(MW_BIND_ERR),
		WC(BAD_RESP_ERR),
		WC(LOC_ACCESS_ERR),
		WC(REM_INV_REQ_ERR),
		WC(REM_ACCESS_ERR),
		WC(REM_OP_ERR),
		WC(RETRY_EXC_ERR),
		WC(RNR_RETRY_EXC_ERR),
		WC(LOC_RDD_VIOL_ERR),
		WC(REM_INV_RD_REQ_ERR),
		WC(REM_ABORT_ERR),
		WC(INV_EECN_ERR),
		WC(INV_EEC_STATE_ERR),
		WC(FATAL_ERR),
		WC(RESP_TIMEOUT_ERR),
		WC(GENERAL_ERR),
		WC(TM_ERR),
		WC(TM_RNDV_INCOMPLETE),
	};

	return pick(names, ARRAY_SIZE(names), status);
}

const char *ibal__event_type_name(enum ibv_event_type type)
{
	static const char *const names[] = {
		EVENT(CQ_ERR),
		EVENT(QP_FATAL),
		EVENT(QP_REQ_ERR),
		EVENT(QP_ACCESS_ERR),
		EVENT(COMM_EST),
		EVENT(SQ_DRAINED),
		EVENT(PATH_MIG),
		EVENT(PATH_MIG_ERR),
		EVENT(DEVICE_FATAL),
		EVENT(PORT_ACTIVE),
		EVENT(PORT_ERR),
		EVENT(LID_CHANGE),
		EVENT(PKEY_CHANGE),
		EVENT(SM_CHANGE),
		EVENT(SRQ_ERR),
		EVENT(SRQ_LIMIT_REACHED),
		EVENT(QP_LAST_WQE_REACHED),
		EVENT(CLIENT_REREGISTER),
		EVENT(GID_CHANGE),
		EVENT(WQ_FATAL),
	};

	return pick(names, ARRAY_SIZE(names), type);
}

const char *ibal__port_state_name(enum ibv_port_state state)
{
	static const char *const names[] = {
		PORT(NOP), PORT(DOWN), PORT(INIT), PORT(ARMED), PORT(ACTIVE), PORT(ACTIVE_DEFER),
	};

	return pick(names, ARRAY_SIZE(names), state);
}
