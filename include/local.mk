# One line for each file: ibal_HEADERS += include/ibal/NAME.h
ibal_HEADERS += include/ibal/cm.h
ibal_HEADERS += include/ibal/ibal.h
ibal_HEADERS += include/ibal/ibal.hpp
ibal_HEADERS += include/ibal/obj.h
ibal_HEADERS += include/ibal/class.h
ibal_HEADERS += include/ibal/verbs.h
ibal_HEADERS += include/ibal/version.h
ibal_HEADERS += include/ibal/soft.h
ibal_HEADERS += include/ibal/pool.h
ibal_HEADERS += include/ibal/stream.h

ibalinternaldir = $(ibaldir)/internal
ibalinternal_HEADERS = include/ibal/internal/pin.h
ibalinternal_HEADERS += include/ibal/internal/unwind.h
