"""The message that explains a pause for compilation."""

import io
import sys
import threading
import types

import pytest

from nearkin.jit import compiler, simd
from nearkin.jit.notice import CompilationNotice
from tests.streams import NotebookStream, TerminalStream


def join_timers():
    for thread in threading.enumerate():
        if isinstance(thread, threading.Timer):
            thread.join(timeout=30)


@pytest.mark.parametrize(
    ("stream_class", "expected_count"), [(TerminalStream, 1), (NotebookStream, 1), (io.StringIO, 0)]
)
def test_notice_prints_once_during_compilation(monkeypatch, stream_class, expected_count):
    monkeypatch.setattr(sys, "stderr", stream_class())
    notice = CompilationNotice(delay_seconds=0.01)
    for _ in range(2):
        with notice.track_compilation(), notice.track_compilation():
            join_timers()
            assert sys.stderr.getvalue().count("compiling") == expected_count


def test_notice_ignores_short_compilation(monkeypatch):
    monkeypatch.setattr(sys, "stderr", TerminalStream())
    with CompilationNotice(delay_seconds=20).track_compilation():
        pass
    join_timers()
    assert not sys.stderr.getvalue()


def test_notice_accepts_stream_without_isatty(monkeypatch):
    messages = []
    monkeypatch.setattr(sys, "stderr", types.SimpleNamespace(write=messages.append))
    with CompilationNotice(delay_seconds=0).track_compilation():
        join_timers()
    assert not messages


def test_compiler_tracks_cache_miss(monkeypatch):
    monkeypatch.setattr(sys, "stderr", TerminalStream())
    monkeypatch.setattr(compiler, "_notice", CompilationNotice(delay_seconds=0))

    def return_zero():
        join_timers()
        return simd.make_constant(0, simd.I64)

    compiler.compile_microkernel(object(), return_zero, persist=False)
    assert "compiling" in sys.stderr.getvalue()
