check_PROGRAMS += examples/nvmf/nvmf-target
examples_nvmf_nvmf_target_SOURCES = examples/nvmf/main.c examples/nvmf/queue.c \
	examples/nvmf/controller.c
