/*
 * How a program that runs under tests/mlx5/run controls the model. The model is preloaded, not
 * linked, so MODEL() looks each function up. It gives NULL in a program that has no model:
 *
 *	MODEL(model_begin_removal)();
 *
 * The model also reads two variables each time that a device is opened:
 *
 *	MODEL_STEPPED=1		no thread plays the adapter: the program calls model_step()
 *	MODEL_COMMAND_US=N	as model_set_command_time(N)
 */
#ifndef TESTS_MLX5_CONTROL_H
#define TESTS_MLX5_CONTROL_H

#include <dlfcn.h>
#include <stdbool.h>
#include <stdint.h>

#define MODEL_DEVICE "mlx5_0"
#define MODEL(function) ((__typeof__(&(function)))dlsym(RTLD_DEFAULT, #function))

#pragma GCC visibility push(default)

/* Executes what has been posted, on every QP or on one. Each returns the number of WQEs. */
int model_step(void);
int model_step_qp(uint32_t qp_num);

/*
 * A send arrives from another host. False: the QP cannot receive, or has no buffer that fits. Up to
 * 32 bytes travel in the CQE, and reach the buffer only when that is polled.
 */
bool model_deliver(uint32_t qp_num, const void *bytes, uint32_t length);

/*
 * Each command that creates, modifies or destroys an object now blocks its caller for this long
 * before it takes effect, as a firmware command does. Traffic and other threads' commands go on.
 */
void model_set_command_time(unsigned microseconds);

/*
 * The kernel removes a device in two steps. After the first, the device cannot be listed or opened
 * and every command fails with EIO, but its QPs still run and write to memory.
 */
void model_begin_removal(void);

/*
 * After the second, all objects are gone, with no flush. Their unread events are withdrawn, reading
 * a completion channel fails with EIO, and each context gets IBV_EVENT_DEVICE_FATAL. This call
 * takes the first step too, if need be.
 */
void model_finish_removal(void);

/* Adds the device again. Contexts from before the removal stay dead. */
void model_restore(void);

#pragma GCC visibility pop

#endif
