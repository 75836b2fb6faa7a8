lib_sources += al/provider/soft/remote/drive.c
lib_sources += al/provider/soft/remote/requester.c
lib_sources += al/provider/soft/remote/responder.c
lib_sources += al/provider/soft/remote/socket.c
lib_sources += al/provider/soft/remote/wire.c
