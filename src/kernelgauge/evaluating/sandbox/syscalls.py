"""A seccomp filter for what Landlock leaves open, built with libseccomp."""

import ctypes
import errno
import fcntl
import functools
import os
import socket
from collections.abc import Iterator

from kernelgauge.errors import UnavailableError

_ALLOW, _ASK, _RETURN_ERROR = 0x7FFF0000, 0x7FC00000, 0x00050000
_REFUSE, _ABSENT, _PRETEND = (_RETURN_ERROR | code for code in (errno.EPERM, errno.ENOSYS, 0))
_UNEQUAL, _MASKED = 1, 7
_ALL_THREADS, _NO_SPECULATION_BARRIER = 4, 7
_GO_ON = 1
_INT = 0xFFFFFFFF

_REFUSED = """socket connect io_uring_setup keyctl add_key request_key bpf perf_event_open
shmget shmat shmctl semget semop semtimedop semctl msgget msgsnd msgrcv msgctl mq_open mq_unlink
inotify_add_watch fanotify_init unshare setns"""
# Compilers and Python's library fail if these do, and a filter can't see whose file is meant.
_PRETENDED = """chmod fchmod fchmodat chown fchown lchown fchownat utime utimes futimesat utimensat
setxattr lsetxattr fsetxattr removexattr lremovexattr fremovexattr setpriority ioprio_set"""
_SCHEDULING = "sched_setaffinity sched_setscheduler sched_setparam sched_setattr"
_SIGNALLING = "kill tgkill rt_sigqueueinfo rt_tgsigqueueinfo"
_STARTING = "clone clone3 fork vfork"
_NEWER = range(452, 512)  # from Linux 6.6 on, with more ways to change a file's attributes
_SET_OWNER_EX, _SOCKET_OWNERS = 15, (0x8901, 0x8902)


class _Condition(ctypes.Structure):
    _fields_ = (
        ("argument", ctypes.c_uint),
        ("test", ctypes.c_int),
        ("first", ctypes.c_uint64),
        ("second", ctypes.c_uint64),
    )


class _Answer(ctypes.Structure):
    _fields_ = (
        ("id", ctypes.c_uint64),
        ("value", ctypes.c_int64),
        ("error", ctypes.c_int32),
        ("flags", ctypes.c_uint32),
    )


@functools.cache
def library() -> ctypes.CDLL:
    try:
        found = ctypes.CDLL("libseccomp.so.2")
        found.seccomp_init.restype = ctypes.c_void_p
        found.seccomp_notify_fd.restype = ctypes.c_int
    except (OSError, AttributeError):
        raise UnavailableError(
            "the sandbox can't start without libseccomp 2.5 or later; install libseccomp2"
        ) from None
    return found


def install(has_signal_scope: bool) -> int:
    """For all threads of this process. Returns the descriptor on which each start of a process or
    a thread then waits for an `answer`.
    """
    api = library()
    rules = ctypes.c_void_p(api.seccomp_init(_ALLOW))
    for attribute in (_ALL_THREADS, _NO_SPECULATION_BARRIER):
        _check(api.seccomp_attr_set(rules, attribute, 1))
    for names, action, condition in _rules(has_signal_scope):
        for number in map(api.seccomp_syscall_resolve_name, names.encode().split()):
            if number >= 0:  # otherwise this architecture has no such call
                tests = (1, ctypes.byref(condition)) if condition else (0, None)
                _check(api.seccomp_rule_add_array(rules, action, number, *tests))
    for number in _NEWER:
        _check(api.seccomp_rule_add_array(rules, _ABSENT, number, 0, None))
    _check(api.seccomp_load(rules))
    return _check(api.seccomp_notify_fd(rules))


def answer(descriptor: int, is_allowed: bool) -> None:
    """To the start that has waited longest. One that is refused fails with EAGAIN."""
    api, question, room = library(), ctypes.POINTER(ctypes.c_uint64)(), ctypes.POINTER(_Answer)()
    _check(api.seccomp_notify_alloc(ctypes.byref(question), ctypes.byref(room)))
    if api.seccomp_notify_receive(descriptor, question) == 0:  # unless it has been interrupted
        room[0] = _Answer(question[0], 0, *((0, _GO_ON) if is_allowed else (-errno.EAGAIN, 0)))
        api.seccomp_notify_respond(descriptor, room)
    api.seccomp_notify_free(question, room)


def _rules(has_signal_scope: bool) -> Iterator[tuple[str, int, _Condition | None]]:
    yield _REFUSED, _REFUSE, None
    yield _PRETENDED, _PRETEND, None
    yield _STARTING, _ASK, None
    yield _SCHEDULING, _PRETEND, _Condition(0, _UNEQUAL, 0)
    yield "prlimit64", _REFUSE, _Condition(0, _UNEQUAL, 0)
    for kind in (socket.SOCK_DGRAM, socket.SOCK_RAW):  # either can send to any named socket
        yield "socketpair", _REFUSE, _Condition(1, _MASKED, 0xF, kind)
    if not has_signal_scope:  # then it can't signal its own children either
        yield _SIGNALLING, _REFUSE, _Condition(0, _UNEQUAL, os.getpid())
        yield "tkill pidfd_send_signal", _REFUSE, None
        for command in (fcntl.F_SETOWN, _SET_OWNER_EX):
            yield "fcntl", _REFUSE, _Condition(1, _MASKED, _INT, command)
        for command in _SOCKET_OWNERS:
            yield "ioctl", _REFUSE, _Condition(1, _MASKED, _INT, command)


def _check(result: int) -> int:
    if result < 0:
        raise OSError(-result, f"seccomp failed: {os.strerror(-result)}")
    return result
