if HAVE_CHECK
check_PROGRAMS += tests/nvmf/host
endif

tests_nvmf_host_SOURCES = tests/nvmf/host.c
tests_nvmf_host_LDADD = $(support_archive) libibal.a $(test_libs)

check_PROGRAMS += tests/nvmf/disk
tests_nvmf_disk_SOURCES = tests/nvmf/disk.c
tests_nvmf_disk_LDADD =
