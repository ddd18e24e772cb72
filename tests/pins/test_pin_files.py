"""The pin file format, recording, and `autopatch pins check`. No torch needed."""

import errno
import os
import signal
import sys
import tracemalloc
from types import SimpleNamespace

import pytest
from support import fork, python, run

from autopatch import AutopatchError
from autopatch.pins import pin_file as file
from autopatch.pins import record
from autopatch.pins.pin_file import Pin
from autopatch.pins.pin_table import PinTable

pytestmark = pytest.mark.harmless

# Version 1 as users have stored it. Every later autopatch must read this text the same way.
VERSION_1 = """version = 1

[[pin]]
kernel = "fla.modules.*"  # café
config = { BT = 16, num_warps = 8 }

[[pin]]
kernel = "app.matmul"
key = { D = 128, causal = true, scale = 0.5, shape = [1, 2], mode = "fast" }
dtypes = ["float16", "torch.float16"]
device = "NVIDIA H200"
config = { maxnreg = "None", BT = 64 }
"""
KEY = (("D", 128), ("causal", True), ("mode", "fast"), ("scale", 0.5), ("shape", (1, 2)))
PINS = [
    Pin("fla.modules.*", (("BT", 16), ("num_warps", 8))),
    Pin("app.matmul", (("BT", 64), ("maxnreg", "None")), KEY, ("float16", "float16"), "NVIDIA H200"),
]
# The same for version 2.
VERSION_2 = """version = 2

[[inductor]]
name = "triton_red_fused_sum"
id = "0123456789abcdef01234567"
device = "NVIDIA H200"
config = { R0_BLOCK = 1024, XBLOCK = 1, num_stages = 1, num_warps = 8 }

[[inductor]]
id = "76543210fedcba9876543210"
config = { ms = [0.012, inf] }

[[pin]]
kernel = "a.b"
config = { B = 1 }
"""
ONE = 'version = 1\n[[pin]]\nkernel = "a.b"\nconfig = { B = 1 }\n'


def load(path):
    return [pin._replace(where="") for pin in file.load(str(path))]


def check(*paths):
    return run(sys.executable, "-m", "autopatch", "pins", "check", *paths, check=False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", " \n\n"])
def test_version_1_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "pins").write_bytes(VERSION_1.strip().replace("\n", newline).encode(encoding))
    assert load(tmp_path / "pins") == PINS


def test_version_2_reads_the_same():
    block = (("R0_BLOCK", 1024), ("XBLOCK", 1), ("num_stages", 1), ("num_warps", 8))
    assert [pin._replace(where="") for pin in file.parse(VERSION_2, "pins")] == [
        Pin("a.b", (("B", 1),)),
        Pin("triton_red_fused_sum", block, device="NVIDIA H200", id="0123456789abcdef01234567"),
        Pin("inductor", (("ms", (0.012, float("inf"))),), id="76543210fedcba9876543210"),
    ]


def test_a_pasted_device_name_reads_as_a_typed_one():
    assert file.parse(ONE + 'device = "NVIDIA\xa0H100\u202f80GB\xa0"', "pins")[0].device == "NVIDIA H100 80GB"


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (None, "No such file"),
        ("version = ", "not valid TOML"),
        ("", "version = 1"),
        ("version = 3\nnew_field = 1", "version 3 is newer"),
        (VERSION_2.replace("version = 2", "version = 1"), "version = 2"),
        (VERSION_2.replace("id =", "# id ="), "inductor pin 1 (triton_red_fused_sum): id must be"),
        (VERSION_2.replace("name =", "kernel ="), "inductor pin 1 (no name): unknown field 'kernel'"),
        (ONE.replace("[[pin]]", "[pin]"), "double brackets"),
        (ONE + "dtype = []", "pin 1 (a.b): unknown field 'dtype'. Did you mean dtypes?"),
        (ONE + "key = 3", "pin 1 (a.b): key must be a table"),
        (ONE + 'dtypes = "float16"', "pin 1 (a.b): dtypes must be a list"),
        (ONE.replace("{ B = 1 }", "{}"), "pin 1 (a.b): config must have"),
        (ONE.replace('kernel = "a.b"', ""), "pin 1 (no kernel): kernel must be"),
        (ONE + '[[pin]]\nkernel = "a.b"\nconfig = { B = 2 }', "pin 2 (a.b) cover the same launches"),
        (ONE.encode("utf-16"), "save it as UTF-8"),
        pytest.param(ONE + "#" * 2**24, "larger than 16 MB", id="large"),
        pytest.param("version = 1\n" + "b . " * 50_000 + "b = 1", "more than 8 parts", id="a long key"),
        pytest.param(ONE + "key." + '"a=b".' * 2000 + "a = 1", "more than 8 parts", id="a long quoted key"),
        pytest.param(ONE + "[" + "x." * 2000 + "x]", "more than 8 parts", id="a long header"),
    ],
)
def test_an_error_names_the_file_and_the_pin(tmp_path, content, complaint):
    path = tmp_path / "pins.toml"
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    child = check(path)
    assert child.returncode == 1
    assert child.stdout == ""
    assert len(child.stderr.splitlines()) == 1
    assert str(path) in child.stderr
    assert complaint in child.stderr


def test_check_accepts_a_good_file(tmp_path):
    (path := tmp_path / "pins.toml").write_text(VERSION_1, encoding="utf-8")
    child = check(path)
    assert child.returncode == 0
    assert child.stdout == f"{path}: valid, 2 pins\n"


def launch(n):
    return SimpleNamespace(kernel="app.matmul", key={"m": 1, "n": n}, dtypes=("float16",), device="H200")


def test_the_most_specific_pin_wins():
    ranked = [
        Pin("app.matmul", (("B", 0),), (("n", 2),), ("float16",), "H200"),
        Pin("app.matmul", (("B", 1),), (("m", 1), ("n", 2))),
        Pin("app.matmul", (("B", 2),), device="H200"),
        Pin("app.matmul", (("B", 3),)),
        Pin("*", (("B", 4),), (("n", 2),)),
        Pin("app.mat*", (("B", 5),)),
        Pin("app.*", (("B", 6),)),
    ]
    others = [Pin("app.matmul", (("B", 9),), (("n", 3),), device="H200"), Pin("app.matmul", (("B", 9),), device="A10")]
    for start, best in enumerate(ranked):
        assert PinTable([*others, *reversed(ranked[start:])]).find(launch(2)) == best
    assert PinTable(others).find(launch(2)) is None


def test_equally_specific_pins_conflict():
    table = PinTable([Pin("app.matmul", (("B", 1),), device="H200"), Pin("app.matmul", (("B", 2),), (("n", 2),))])
    with pytest.raises(AutopatchError, match="equally well"):
        table.find(launch(2))


def numbered(number, block=1):
    return Pin("a.b", (("B", block),), (("n", number),))


def test_recording_is_in_a_stable_order_and_keeps_earlier_pins(tmp_path):
    for name, numbers in (("up", (1, 2, 3)), ("down", (3, 2, 1))):
        for number in numbers:
            record.add(str(tmp_path / name), numbered(number))
    record.add(str(tmp_path / "up"), numbered(2, block=9))
    assert (tmp_path / "up").read_bytes() == (tmp_path / "down").read_bytes()


def test_users_text_stays_text(tmp_path):
    text = 'a"\\\n[[pin]]\x00\x7f é 😀 # }'
    pin = Pin(text, ((text, text),), (("inf", float("inf")), ("small", 1e-9), ("tuple", (text, 2))), (text,), text)
    record.add(str(tmp_path / "pins"), pin)
    assert load(tmp_path / "pins") == [pin]


def test_recording_refuses_a_file_that_it_did_not_generate(tmp_path):
    (path := tmp_path / "pins").write_text(ONE)
    with pytest.raises(AutopatchError, match="did not generate"):
        record.add(str(path), numbered(1))
    assert path.read_text() == ONE


def test_a_file_stays_version_1_until_it_needs_more(tmp_path):
    fill(path := tmp_path / "pins")
    assert "\nversion = 1\n" in path.read_text()
    record.add(str(path), generated := Pin("mm", (("pad", True),), id="ab"))
    assert set(load(path)) == {generated, *map(numbered, range(LARGE))}


LARGE = 700  # so many pins are appended


def fill(path):
    path.write_text(f"{file.MARK}\n" + file.render(list(map(numbered, range(LARGE)))))


def test_a_large_recording_handles_each_pin_once_and_is_sorted_at_exit(tmp_path):
    fill(path := tmp_path / "pins")
    counted = python(f"""
        from autopatch.pins import pin_file, record
        handled, render, parse = [], pin_file.render_pin, pin_file._parse_pin
        pin_file.render_pin = lambda *args: handled.append(1) or render(*args)
        pin_file._parse_pin = lambda *args: handled.append(1) or parse(*args)
        for number in range(10_000, 0, -1):
            record.add({str(path)!r}, pin_file.Pin("a.b", (("B", 1),), (("n", number),)))
        print(len(handled))
    """)
    assert int(counted.stdout) == 10_001
    assert path.read_text().endswith(file.render(list(map(numbered, range(10_001)))))


def test_a_kill_at_any_byte_of_an_appended_pin_loses_no_other(tmp_path):
    fill(path := tmp_path / "pins")
    whole, last = path.read_bytes(), file.render_pin(Pin("é", (("B", 1),), (("n", 1),))).encode()
    for length in range(len(last) - 1):
        path.write_bytes(whole + last[:length])
        assert file.read_text(str(path)).rstrip() == whole.decode().rstrip()
    record.add(str(path), numbered(LARGE))
    assert set(load(path)) == set(map(numbered, range(LARGE + 1)))


def test_eight_processes_lose_no_pin(tmp_path):
    def add(first):
        for number in range(first, 800, 8):
            record.add(str(tmp_path / "pins"), numbered(number))

    for finish in [fork(add, first) for first in range(8)]:
        finish()
    assert set(load(tmp_path / "pins")) == set(map(numbered, range(800)))


@pytest.mark.parametrize("moment", ["fsync", "replace"])
def test_a_kill_in_the_middle_of_a_write_loses_no_pin(tmp_path, moment):
    def die_writing():
        setattr(os, moment, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        record.add(path, numbered(2))

    record.add(path := str(tmp_path / "pins"), numbered(1))
    with pytest.raises(EOFError):
        fork(die_writing)()
    record.add(path, numbered(3))
    assert load(path) == [numbered(1), numbered(3)]


def test_dots_in_names_numbers_and_comments_are_no_long_key(tmp_path):
    name = ".".join("abcdefghijklmnop")
    (path := tmp_path / "pins.toml").write_text(ONE.replace("a.b", name) + f"key = {{ s = {[0.5] * 20} }}  # {name}")
    assert [pin.kernel for pin in file.load(str(path))] == [name]


@pytest.mark.parametrize("quotes", ['"', '"""'])
@pytest.mark.parametrize("piece", ["a.", r"\".", r"\\"])
def test_a_long_string_is_no_long_key_and_takes_little_memory(piece, quotes):
    text = ONE.replace('"a.b"', quotes + piece * 50_000 + quotes)
    tracemalloc.start()
    assert len(file.parse(text, "pins.toml")) == 1
    assert tracemalloc.get_traced_memory()[1] < 20 * len(text)


def test_pins_with_distinct_key_names_are_not_compared_with_each_other():
    class Name(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            comparisons.append(None)
            return str.__eq__(self, other)

    comparisons = []
    table = PinTable(Pin("a.b", (("B", 1),), ((Name(f"n{index}"), 1),)) for index in range(500))
    assert len(table.pins) == 500
    assert len(comparisons) < 500


@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_a_failed_write_leaves_the_old_file_and_no_draft(step, tmp_path):
    def full(*args):
        raise OSError(errno.ENOSPC, "full")

    record.add(path := str(tmp_path / "pins.toml"), numbered(1))
    setattr(os, step, full)
    with pytest.raises(OSError, match="full"):
        record.add(path, numbered(2))
    assert len(file.load(path)) == 1
    assert list(tmp_path.glob("*.tmp")) == []
