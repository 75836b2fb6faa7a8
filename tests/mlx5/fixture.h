/*
 * For tests that need the mlx5 model, through the library or through libibverbs alone. The rig
 * starts libibverbs before main(), so a variable such as RDMAV_ALLOW_DISASSOC_DESTROY belongs in
 * "runs".
 */
#ifndef TESTS_MLX5_FIXTURE_H
#define TESTS_MLX5_FIXTURE_H

#include "tests/contract/common.h"
#include "tests/mlx5/control.h"

/* Skips the test unless the program runs under tests/mlx5/run. */
static inline void need_model(void)
{
	if (!MODEL(model_step))
		test_skip("it needs the mlx5 model: run it with tests/mlx5/run");
}

static inline struct rig *model_rig(void)
{
	need_model();
	return rig_open(NULL);
}

#endif
