"""Atomic writes, and the temporary files of killed writers."""

import subprocess
import sys

from fastrec.files import replacing

KILLED_WRITER = """
import os, sys
from fastrec.files import replacing
with replacing(sys.argv[1]) as temp_path:
    temp_path.write_text("partial")
    os.kill(os.getpid(), 9)
"""


def test_next_write_removes_only_abandoned_temporary_files(tmp_path):
    (tmp_path / ".fastrec-notes.tmp").write_text("a user's file")
    with replacing(tmp_path / "slow") as slow_path:
        slow_path.write_text("slow")
        subprocess.run([sys.executable, "-c", KILLED_WRITER, tmp_path / "model"], check=False)
        assert len(list(tmp_path.iterdir())) == 3
        with replacing(tmp_path / "model") as temp_path:
            temp_path.write_text("complete")
    contents = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert contents == {".fastrec-notes.tmp": "a user's file", "slow": "slow", "model": "complete"}
