/* The library's version, and the attribute macros that the other headers share. */
#ifndef IBAL_VERSION_H
#define IBAL_VERSION_H

#define IBAL_VERSION_MAJOR 1
#define IBAL_VERSION_MINOR 0
#define IBAL_VERSION_PATCH 0

/* For comparisons: #if IBAL_VERSION >= IBAL_MAKE_VERSION(1, 0, 0) */
#define IBAL_MAKE_VERSION(major, minor, patch) (10000 * (major) + 100 * (minor) + (patch))
#define IBAL_VERSION IBAL_MAKE_VERSION(IBAL_VERSION_MAJOR, IBAL_VERSION_MINOR, IBAL_VERSION_PATCH)

#ifdef __GNUC__
#define IBAL_MUST_CHECK __attribute__((warn_unused_result))
#define IBAL_PRINTF(string, first) __attribute__((format(printf, string, first)))
#else
#define IBAL_MUST_CHECK
#define IBAL_PRINTF(string, first)
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* The version of the archive, as "major.minor.patch". */
const char *ibal_version(void);

#ifdef __cplusplus
}
#endif

#endif
